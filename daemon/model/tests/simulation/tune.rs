//! `tune`, from what a server's sessions do to the drop-in that is written.

use std::convert::Infallible;

use numasteer_model::activity::{Kind, Session, State};
use numasteer_model::analysis::counts::{Turn, Work};
use numasteer_model::analysis::live::{self, Block, Findings};
use numasteer_model::classes::BackendKind;
use numasteer_model::classes::crowding::{self, Look};
use numasteer_model::doctor::{HostEvidence, Review, ServerEvidence};
use numasteer_model::forecast::{Forecast, PlacementGain};
use numasteer_model::huge_pages::{HugePagesMode, Obstacle, Usage};
use numasteer_model::placement::Identity;
use numasteer_model::policy::{Document, Draft, Facts, HugePages, Policy, Strategy, shipped};
use numasteer_model::status::SegmentStatus;
use numasteer_model::tune::{
    Action, DropIn, Effect, Fate, Foreign, HOST_SETTINGS, Keys, Method, Offer, Search, Server,
    Situation, search,
};
use numasteer_model::{Bytes, ClusterName, Pid};

use crate::host::Dice;
use crate::live::{Server as Load, THRESHOLD, Weather};

const BLOCKS: usize = 12;
const CPUS: usize = 4;
const SCANS: u32 = 8;
const TIME: &str = "2027-01-01T00:00:00Z";

/// The installed policy, with these files on it.
fn policy(files: &[&str]) -> Policy {
    let facts = Facts { nodes: 1, ..Facts::default() };
    let mut draft = Draft::new(&facts);
    let installed = ("observe-only", shipped::text("observe-only").unwrap());
    for (name, text) in [installed].into_iter().chain(files.iter().map(|it| ("policy.yaml", *it))) {
        draft.merge(&Document::parse(name, text).unwrap()).unwrap();
    }
    draft.finish().unwrap()
}

fn session(role: &str) -> Identity {
    Identity { database: Some("shop".into()), role: Some(role.into()), application: None }
}

/// `role` scans, beside point selects by `web`.
fn crowded_by(role: &str) -> Server {
    let activity = |look: u64, pid: u32| Session {
        identity: session(if pid < SCANS { role } else { "web" }),
        state: State::Active,
        statement_start: Some(
            std::time::UNIX_EPOCH
                + std::time::Duration::from_secs(if pid < SCANS { 0 } else { look }),
        ),
        ..Session::new(Pid(pid), Kind::Client)
    };
    let look = |look| Look::from_iter((0..SCANS + 4).map(|pid| (Pid(pid), activity(look, pid))));
    let crowding = crowding::find(&Vec::from_iter((0..11).map(look)), CPUS);
    let evidence = ServerEvidence { name: "/srv/pg".into(), crowding, ..ServerEvidence::default() };
    Server { evidence, forecast: None, cluster: None }
}

fn on_small_pages(size_bytes: Bytes, obstacle: Option<Obstacle>) -> Server {
    let segment = SegmentStatus { size_bytes, page_size_bytes: Bytes::kib(4), huge_pages: false };
    let evidence = ServerEvidence {
        name: "/srv/pg".into(),
        segment: Some(segment),
        pages: Usage { is_aligned: obstacle.is_none(), obstacle, ..Usage::default() },
        ..ServerEvidence::default()
    };
    Server { evidence, forecast: None, cluster: None }
}

/// On a host that has every setting. Only the actions with keys, or about them, are of interest.
fn actions(server: Server, operators: &str, earlier: &DropIn) -> Vec<Action> {
    let offer = |setting| Offer { setting, evidence: String::new(), why: "", owners: Vec::new() };
    let mut review = Review::of(&HostEvidence::default(), std::slice::from_ref(&server.evidence));
    review.findings.retain(|finding| matches!(finding.check, "crowding" | "huge_pages"));
    let situation = Situation {
        review: &review,
        servers: &[server],
        offers: &Vec::from_iter(HOST_SETTINGS.iter().map(offer)),
        operators: &policy(&[operators]),
        start: &policy(&[operators, &earlier.text()]),
    };
    situation.actions()
}

fn first_run(server: Server, operators: &str) -> Vec<Action> {
    actions(server, operators, &DropIn::default())
}

/// Point selects arrive as the weather has it, and share the CPUs with the scans by weight.
fn turn(load: &mut Load, dice: &mut Dice, policy: &Policy, role: &str) -> Turn {
    let classes = policy.defaults.classes.iter().filter(|_| policy.weights.is_on());
    let class = classes.into_iter().find(|it| it.matches(BackendKind::Client, &session(role)));
    let weight = class.map_or(1.0, |class| f64::from(class.weight.0) / 100.0);
    let requests: f64 = (0..10).map(|_| load.rate()).sum();
    let ran = requests * 1e-5;
    let waited = ran * (0.2 + weight * f64::from(SCANS) / CPUS as f64) * (0.8 + 0.4 * dice.unit());
    let scanning = Work::new(10.0 * CPUS as f64 - ran, Some(40.0), 10.0);
    Turn {
        seconds: 10.0,
        transactions: requests,
        ours: 0.0,
        active_seconds: Some(ran + waited + 10.0 * f64::from(SCANS)),
        cpu_seconds: 10.0 * CPUS as f64,
        sessions: [
            (session("web"), Work::new(ran, Some(waited), requests)),
            (session(role), scanning),
        ]
        .into(),
    }
}

fn tune_beside_scans(actions: &[Action], role: &str, weather: Weather, seed: u64) -> Search {
    let (mut load, mut dice) = (Load::new(weather, seed, (1.0, 1.0)), Dice(!seed));
    let Ok(found) = search(actions, |_, sides| {
        let sides = sides.map(|keys| policy(&[&format!("version: 1\n{}", keys.yaml())]));
        let mut blocks = Vec::new();
        while blocks.len() < BLOCKS && !live::one_side_hurts(&blocks) {
            for order in live::order(dice.unit() < 0.5) {
                let mut block = Block::default();
                for side in order.map(|side| side as usize) {
                    block[side] = turn(&mut load, &mut dice, &sides[side], role);
                }
                blocks.push(block);
            }
        }
        Ok::<_, Infallible>(Findings::of(&blocks, THRESHOLD))
    });
    found
}

fn kept(search: &Search) -> Vec<&str> {
    search.kept().map(|attempt| attempt.name).collect()
}

fn written_for(role: &str) -> DropIn {
    let found = tune_beside_scans(&first_run(crowded_by(role), "{}")[..1], role, Weather::Calm, 1);
    DropIn::default().with(&found, TIME)
}

#[test]
fn a_class_for_scans_beside_point_selects_is_found_and_kept_with_no_hint() {
    let actions = first_run(crowded_by("bi"), "{}");
    assert_eq!((actions[0].name, actions.len()), ("classes", 7));
    for weather in [Weather::Calm, Weather::Ramp, Weather::Wander] {
        for seed in 0..5 {
            let found = tune_beside_scans(&actions, "bi", weather, seed);
            assert_eq!(
                kept(&found),
                ["classes"],
                "{weather:?} {seed}: {:?}",
                found.attempts[0].reason
            );
            let text = DropIn::default().with(&found, TIME).text();
            let tuned = policy(&[&text]);
            assert!(tuned.weights.is_on() && text.contains("waiting for a CPU: 0."), "{text}");
            assert_eq!(tuned.defaults.classes[0].roles, ["bi"]);
        }
    }
}

/// `LIVE_SEEDS=1000 cargo test --workspace --test simulation tune -- --nocapture` gives the
/// manual's figures.
#[test]
fn with_nothing_to_gain_something_is_kept_at_most_once_in_twenty() {
    #[expect(clippy::disallowed_methods, reason = "a longer run can be asked for")]
    let seeds = std::env::var("LIVE_SEEDS").map_or(40, |count| count.parse().unwrap());
    let actions = first_run(crowded_by("bi"), "{}");
    for weather in [
        Weather::Calm,
        Weather::Ramp,
        Weather::Wander,
        Weather::Waves,
        Weather::Bursts,
        Weather::All,
    ] {
        let (mut won, mut was_kept) = (0, 0);
        for seed in 0..seeds {
            let mut load = Load::new(weather, 1_000_000 * weather as u64 + seed, (1.0, 1.0));
            let Ok(found) = search(&actions, |_, _| {
                Ok::<_, Infallible>(Findings::of(&load.afresh().blocks(BLOCKS), THRESHOLD))
            });
            won += u64::from(found.confirmation.is_some());
            was_kept += u64::from(!kept(&found).is_empty());
        }
        println!("{weather:?}: of {seeds}, something won in {won} and was kept in {was_kept}");
        assert!(20 * was_kept <= seeds, "{weather:?}: {was_kept} of {seeds}");
    }
}

#[test]
fn a_winner_that_is_not_confirmed_is_not_kept_and_a_failure_keeps_nothing() {
    let actions = first_run(crowded_by("bi"), "{}");
    let findings = |b| Findings::of(&Load::new(Weather::Calm, 1, b).blocks(BLOCKS), THRESHOLD);
    let mut asked = Vec::new();
    let Ok(found) = search(&actions[..2], |name, [a, b]| {
        asked.push([a.clone(), b.clone()]);
        Ok::<_, Infallible>(findings(if name == "winners" { (1.0, 1.0) } else { (1.0, 0.5) }))
    });
    let (first, both) =
        (actions[0].policy.clone(), actions[0].policy.clone().with(&actions[1].policy));
    let (none, second) = (Keys::default(), actions[1].policy.clone());
    let sides =
        [[&none, &first], [&first, &both], [&second, &both], [&first, &both], [&none, &both]];
    assert!(asked.iter().map(|it| it.each_ref()).eq(sides), "{asked:?}");
    assert!(kept(&found).is_empty() && found.attempts[0].reason.contains("did not confirm"));
    let failing =
        search(&actions, |name, _| (name != "winners").then(|| findings((1.0, 0.5))).ok_or(()));
    assert!(failing.is_err());
}

#[test]
fn huge_pages_are_applied_on_their_evidence_and_say_so() {
    let huge = |size, obstacle, operators| {
        let actions = first_run(on_small_pages(size, obstacle), operators);
        actions.into_iter().find(|it| it.name == "huge_pages").unwrap()
    };
    let large = Bytes::gib(8);
    let action = huge(large, Some(Obstacle::HostDoesNotAlign), "{}");
    assert_eq!(action.effect, Effect::NeedsRestart);
    let found = search(&[action], |_, _| Err("nothing is to be compared")).unwrap();
    assert_eq!(found.attempts[0].fate, Fate::NotCompared);
    let text = DropIn::default().with(&found, TIME).text();
    assert!(text.contains("not compared") && !text.contains("Measured"), "{text}");
    let tuned = policy(&[&text]).defaults;
    assert_eq!(
        (tuned.host.hugepages, tuned.memory.huge_pages),
        (Some(HugePages::Transparent), HugePagesMode::Auto)
    );

    assert_eq!(huge(large, None, "{}").effect, Effect::Live);
    assert_eq!(huge(Bytes::mib(140), None, "{}").apply, Method::Leave);
    assert_eq!(huge(large, Some(Obstacle::OldKernel), "{}").effect, Effect::ByHand);
    for operators in [
        "memory: {huge_pages: off}",
        "host: {hugepages: off}",
        "host: {hugepages: auto}",
        "host: {transparent_hugepages_shmem: never}",
    ] {
        let action = huge(large, Some(Obstacle::HostDoesNotAlign), operators);
        assert_eq!(action.apply, Method::Leave, "{operators}");
    }
}

#[test]
fn what_the_operator_set_is_left_to_the_operator() {
    for operators in [
        "weights: off",
        "{weights: on, classes: [{name: mine, role: etl, weight: 5}]}",
        "neighbours: [{unit: backup.service, weight: 1}]",
    ] {
        let action = first_run(crowded_by("bi"), operators).remove(0);
        assert_eq!((action.effect, action.apply), (Effect::ByHand, Method::Leave), "{operators}");
    }
    for operators in [
        "host: {autogroup: on}",
        "host: {autogroup: null}",
        "host: {sysctl: {kernel.sched_autogroup_enabled: 1}}",
    ] {
        assert!(first_run(crowded_by("bi"), operators).iter().all(|it| it.name != "autogroup"));
    }
    let placement = |operators, cluster: Option<&str>| {
        let gain =
            PlacementGain { reason: "half of its accesses are remote".into(), by_cache: false };
        let server = Server {
            evidence: ServerEvidence::default(),
            forecast: Some(Forecast { placement: Some(gain), ..Forecast::default() }),
            cluster: cluster.map(|name| name.parse().unwrap()),
        };
        first_run(server, operators).remove(0)
    };
    assert_eq!(placement("placement: {strategy: off}", None).effect, Effect::ByHand);
    let two = "clusters: {'a.b: c': {}, other: {placement: {strategy: confine}}}";
    assert_eq!(placement(two, Some("other")).effect, Effect::ByHand);
    let tuned = policy(&[two, &placement(two, Some("a.b: c")).policy.yaml()]);
    let strategy =
        |name: &str| tuned.of(&name.parse::<ClusterName>().unwrap()).unwrap().placement.strategy;
    assert_eq!([strategy("a.b: c"), strategy("other")], [Strategy::Adaptive, Strategy::Confine]);
}

#[test]
fn a_second_run_adds_to_the_first_and_gives_way_to_the_operator() {
    let first = written_for("bi");
    assert_eq!(DropIn::parse(&first.text()).as_ref(), Ok(&first));
    assert_eq!(actions(crowded_by("bi"), "{}", &first)[0].apply, Method::Leave);

    let more = actions(crowded_by("etl"), "{}", &first);
    let won = Findings::of(&Load::new(Weather::Calm, 1, (1.0, 0.5)).blocks(BLOCKS), THRESHOLD);
    let Ok(found) = search(&more[..2], |_, _| Ok::<_, Infallible>(won.clone()));
    let second = first.clone().with(&found, TIME);
    assert_eq!((second.entries.len(), &second.entries[0]), (3, &first.entries[0]));
    let classes = policy(&[&second.text()]).defaults.classes;
    assert!(classes.iter().map(|it| &it.name).eq(["long-queries-2", "long-queries"]));

    let left = second.left_by(&policy(&["classes: [{name: mine, role: etl, weight: 5}]"]));
    assert_eq!(left.keys().yaml(), "host:\n  cpu_governor: performance\n");

    assert_eq!(DropIn::parse("weights: on\n"), Err(Foreign::NotOurs));
    let text = first.text();
    for edited in [
        text.replace("weights: on", "weights: off"),
        format!("{text}# mine\n"),
        format!("# mine\n{text}"),
    ] {
        assert_eq!(DropIn::parse(&edited), Err(Foreign::Edited));
    }
}

#[test]
fn a_name_stays_text_in_the_keys_and_in_the_comments() {
    assert_eq!(first_run(crowded_by("a\nweights: off"), "{}")[0].effect, Effect::ByHand);
    for role in [
        "null",
        "007",
        "a, weight: 9",
        "\"}] # '\\",
        "\u{1b}[2J\u{85}\u{2028}\u{202e}\u{7f}",
        "日本 😀\u{fffe}",
    ] {
        let written = written_for(role);
        let text = written.text();
        let tuned = policy(&[&text]);
        assert!(tuned.weights.is_on(), "{text}");
        assert_eq!(tuned.defaults.classes[0].roles, [role], "{text}");
        assert!(
            !text.contains(|c: char| c != '\n' && (c.is_control() || c == '\u{202e}')),
            "{text}"
        );
        assert_eq!(DropIn::parse(&text), Ok(written));
    }
}
