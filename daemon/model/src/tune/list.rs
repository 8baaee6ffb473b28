//! From findings and forecasts to one ranked list.

use serde_json::json;

use super::action::{Action, Effect, Method};
use super::host_settings::Offer;
use super::keys::{Keys, flow};
use crate::ClusterName;
use crate::classes::crowding::Suggestion;
use crate::classes::{BackendKind, Class, Weight};
use crate::doctor::{Finding, Review, ServerEvidence, Severity};
use crate::forecast::Forecast;
use crate::huge_pages::{HugePagesMode, Obstacle};
use crate::memory_guard::GuardMode;
use crate::placement::Identity;
use crate::policy::{ClusterPolicy, Draft, Facts, HugePages, Policy, PoolsBy, Strategy};
use crate::text::percent;

const CLASS_NAME: &str = "long-queries";
const IN_THE_POLICY: &str =
    "The policy asks for it already. With numasteerd running, `status` says what holds it back.";

pub struct Situation<'a> {
    pub review: &'a Review,
    pub servers: &'a [Server],
    pub offers: &'a [Offer],
    /// The policy without what `tune` wrote earlier.
    pub operators: &'a Policy,
    /// The policy with that.
    pub start: &'a Policy,
}

pub struct Server {
    pub evidence: ServerEvidence,
    /// `None` if it could not be watched.
    pub forecast: Option<Forecast>,
    /// Set under a policy that has `clusters`.
    pub cluster: Option<ClusterName>,
}

/// The best first. Gains that the load shows come before what only might be one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Classes,
    HugePages,
    Placement,
    Warning,
    Advice,
    Guess,
}

impl Situation<'_> {
    pub fn actions(&self) -> Vec<Action> {
        let mut ranked = Vec::new();
        for server in self.servers {
            ranked.extend(self.classes(server).map(|action| (Rank::Classes, action)));
            ranked.extend(self.huge_pages(server));
            ranked.extend(self.placement(server).map(|action| (Rank::Placement, action)));
            ranked.extend(self.memory_guard(server));
        }
        let is_offered = |check| self.offers.iter().any(|offer| offer.setting.key == check);
        let others = self.review.findings.iter().filter(|finding| {
            !matches!(finding.check, "huge_pages" | "crowding") && !is_offered(finding.check)
        });
        ranked.extend(self.offers.iter().filter_map(|offer| self.host_setting(offer)));
        ranked.extend(others.map(|finding| (rank_of(finding), by_hand(finding))));
        ranked.sort_by_key(|(rank, _)| *rank);
        ranked.into_iter().map(|(_, action)| action).collect()
    }

    fn start_of(&self, server: &Server) -> &ClusterPolicy {
        let own = server.cluster.as_ref().and_then(|name| self.start.of(name));
        own.unwrap_or(&self.start.defaults)
    }

    fn finding(&self, check: &str, subject: &str) -> Option<&Finding> {
        self.review.findings.iter().find(|it| it.check == check && it.subject == subject)
    }

    fn classes(&self, server: &Server) -> Option<Action> {
        let watched = server.forecast.as_ref().and_then(|it| it.crowded.as_ref());
        let (long_queries, class) = match (watched, &server.evidence.crowding) {
            (Some(crowded), _) => (crowded.long_queries, crowded.suggestion()),
            (None, Some(glimpsed)) => (glimpsed.long_queries, glimpsed.class.clone()),
            (None, None) => return None,
        };
        let mut action = Action {
            name: "classes",
            subject: server.evidence.name.clone(),
            effect: Effect::Live,
            summary: "Give long queries a low CPU weight, so that short ones go first.".into(),
            evidence: format!(
                "long queries want {long_queries:.1} CPUs, and short ones queue behind them"
            ),
            expected:
                "short queries wait less for a CPU; long ones take longer while the CPUs are full"
                    .into(),
            policy: Keys::default(),
            remedy: None,
            apply: Method::Compare,
        };
        let Some(class) = class.filter(can_be_named) else {
            let remedy = "No name that a class can have tells them apart. Give the long ones a role or an \
                          application_name of their own, and run `tune` again.";
            return Some(left_to_operator(action, remedy.into()));
        };
        action.evidence += &format!("; their {} is {}", class.key, json!(class.name));
        let (present, has_weights) = (&self.start_of(server).classes, self.start.weights.is_on());
        if !has_weights {
            action.policy = Keys::one(None, "weights", "on");
        }
        if !holds_back(present, &class) {
            let name = unused_name(present);
            let entry = json!({"name": name, class.key: class.name, "weight": 1});
            let list = Keys::one(server.cluster.as_ref(), "classes", json!([entry]));
            if let Some((_, at)) = list.clash(self.operators) {
                let remedy = format!(
                    "A second list would replace yours. See that the policy has `weights: on`, and \
                     put this first among the `classes` at {at}:\n{}",
                    flow(&entry)
                );
                return Some(left_to_operator(
                    Action { policy: Keys::default(), ..action },
                    remedy,
                ));
            }
            action.policy = action.policy.with(&list);
        }
        let has_others = !self.operators.neighbours.is_empty()
            || self.operators.each().any(|it| !it.classes.is_empty());
        if has_others && !has_weights {
            let remedy = "`weights: on` also puts your own classes and neighbours in force, so it \
                          is yours to add.";
            return Some(left_to_operator(action, remedy.into()));
        }
        Some(self.within_operators_keys(action))
    }

    fn huge_pages(&self, server: &Server) -> Option<(Rank, Action)> {
        let small = server.evidence.small_pages()?;
        let start = self.start_of(server);
        let mut action = Action {
            name: "huge_pages",
            subject: server.evidence.name.clone(),
            effect: if small.needs_restart { Effect::NeedsRestart } else { Effect::Live },
            summary: "Put shared memory on huge pages.".into(),
            evidence: small.evidence,
            expected: small.expected,
            policy: Keys::default(),
            remedy: small.needs_restart.then(|| {
                "Once numasteerd runs with these keys, restart PostgreSQL once, when it suits you. \
                 numasteer never does."
                    .into()
            }),
            apply: if small.is_worthwhile { Method::OnEvidence } else { Method::Leave },
        };
        let rank = if small.is_worthwhile { Rank::HugePages } else { Rank::Guess };
        if start.host.huge_pool().is_some() {
            let remedy = "The policy reserves a pool. Once `verify` shows it, restart PostgreSQL.";
            let (effect, remedy) = (Effect::NeedsRestart, Some(remedy.into()));
            return Some((rank, Action { effect, remedy, apply: Method::Leave, ..action }));
        } else if small.needs_pool {
            let remedy = self.finding("huge_pages", &action.subject)?.remedy.clone();
            return Some((rank, left_to_operator(action, remedy)));
        }
        let aligning = Keys::one(None, "host.hugepages", "transparent");
        // The operator's own `shmem_enabled` may align segments as well as ours would.
        let is_theirs = aligning.clash(self.operators).is_some() && start.host.hugepages.is_none();
        let is_needless =
            is_theirs && server.evidence.pages.obstacle != Some(Obstacle::HostDoesNotAlign);
        if start.host.hugepages != Some(HugePages::Transparent) && !is_needless {
            action.policy = aligning;
        }
        if start.memory.huge_pages != HugePagesMode::Auto {
            let collapsing = Keys::one(server.cluster.as_ref(), "memory.huge_pages", "auto");
            action.policy = action.policy.with(&collapsing);
        }
        if action.policy.is_empty() && small.needs_restart {
            let remedy = "The policy asks for it already. With numasteerd running, restart \
                          PostgreSQL once, when it suits you.";
            action.remedy = Some(remedy.into());
        }
        Some((rank, self.within_operators_keys(action)))
    }

    fn placement(&self, server: &Server) -> Option<Action> {
        let forecast = server.forecast.as_ref()?;
        let (gain, start) = (forecast.placement.as_ref()?, self.start_of(server));
        let key = |is_wanted: bool, key, value| {
            is_wanted.then(|| Keys::one(server.cluster.as_ref(), key, value))
        };
        let away = forecast.away_from_packets_share.zip(forecast.expected_away_from_packets_share);
        let keys = [
            key(away.is_some() && !start.placement.steer_packets, "placement.steer_packets", "on"),
            key(start.placement.strategy != Strategy::Adaptive, "placement.strategy", "adaptive"),
            key(gain.by_cache && start.pools.by != PoolsBy::Cache, "pools.by", "cache"),
        ];
        let remote = forecast.remote_share.zip(forecast.expected_remote_share);
        let falls = |what: &str, shares: Option<(f64, f64)>| {
            let (now, then) = shares.filter(|(now, then)| then < now)?;
            Some(format!("{what} fall from {} to {}", percent(now), percent(then)))
        };
        let gains = [
            falls("backends away from their packets", away),
            falls("remote buffer accesses", remote),
        ];
        let gains = gains.into_iter().flatten().reduce(|all, next| format!("{all}, and {next}"));
        let gains = gains.unwrap_or_else(|| "fewer lines pass between caches".into());
        let expected = format!("{gains}; only a comparison shows what that gains");
        Some(self.within_operators_keys(Action {
            name: "placement",
            subject: server.evidence.name.clone(),
            effect: Effect::Live,
            summary: "Keep backends near the pages and packets that they use.".into(),
            evidence: gain.reason.clone(),
            expected,
            policy: keys.into_iter().flatten().collect(),
            remedy: None,
            apply: Method::Compare,
        }))
    }

    /// `--apply` leaves it out: whether a query may be ended is for the operator to say.
    fn memory_guard(&self, server: &Server) -> Option<(Rank, Action)> {
        let is_undecided = self.start_of(server).memory.guard == GuardMode::Report;
        let footprint = server.evidence.footprint.as_ref().filter(|_| is_undecided)?;
        let action = Action {
            name: "memory_guard",
            subject: server.evidence.name.clone(),
            effect: Effect::Live,
            summary: "Cancel a runaway query before the kernel's kill restarts the server.".into(),
            evidence: footprint.text(),
            expected: "one failed query in place of a crash; nothing while there is room".into(),
            policy: Keys::one(server.cluster.as_ref(), "memory.guard", "on"),
            remedy: Some("It ends queries, so it is yours to add to the policy.".into()),
            apply: Method::Leave,
        };
        Some((if footprint.is_at_risk() { Rank::Warning } else { Rank::Guess }, action))
    }

    fn host_setting(&self, offer: &Offer) -> Option<(Rank, Action)> {
        let Offer { setting, evidence, why, owners } = offer;
        let finding = self.finding(setting.key, "host");
        let policy = Keys::one(None, &format!("host.{}", setting.key), setting.value);
        let is_chosen = policy.clash(self.start).is_some() || !owners.is_empty();
        // A guess is no reason to question a choice.
        if finding.is_none() && (setting.follows_finding || is_chosen) {
            return None;
        }
        let mut action = Action {
            name: setting.key,
            subject: "host".into(),
            effect: Effect::Live,
            summary: finding.map_or(*why, |it| it.summary).into(),
            evidence: finding.map_or(evidence, |it| &it.evidence).clone(),
            expected: "it depends on the load, so only a comparison can tell".into(),
            policy,
            remedy: None,
            apply: Method::Compare,
        };
        if let Some((_, at)) = action.policy.clash(self.start) {
            let remedy = format!(
                "The policy has this key already, at {at}; `verify` compares it with the host."
            );
            action = left_to_operator(action, remedy);
        } else if is_chosen {
            action = left_to_operator(
                action,
                format!("Change it where it is set: {}.", owners.join("; ")),
            );
        }
        Some((finding.map_or(Rank::Guess, rank_of), action))
    }

    /// What the operator set wins.
    fn within_operators_keys(&self, action: Action) -> Action {
        match action.policy.clash(self.operators) {
            Some((key, at)) => left_to_operator(
                action,
                format!(
                    "The policy has another choice for `{key}`, at {at}. Change it there if you agree."
                ),
            ),
            None if action.policy.is_empty() => {
                let remedy = action.remedy.or_else(|| Some(IN_THE_POLICY.into()));
                Action { remedy, apply: Method::Leave, ..action }
            }
            None => action,
        }
    }
}

fn left_to_operator(action: Action, remedy: String) -> Action {
    Action { effect: Effect::ByHand, remedy: Some(remedy), apply: Method::Leave, ..action }
}

fn rank_of(finding: &Finding) -> Rank {
    match finding.severity {
        Severity::Warning => Rank::Warning,
        Severity::Advice => Rank::Advice,
    }
}

fn by_hand(finding: &Finding) -> Action {
    let expected = match finding.check {
        "fsync" | "full_page_writes" => "data that survives a crash, and slower writes",
        "autovacuum" | "track_counts" => "less bloat, and fresh statistics",
        "inactive_slot" => "that WAL is freed",
        "work_mem" => "less risk of running out of memory; large sorts spill to disk sooner",
        _ => "it depends on the load",
    };
    Action {
        name: finding.check,
        subject: finding.subject.clone(),
        effect: Effect::ByHand,
        summary: finding.summary.into(),
        evidence: finding.evidence.clone(),
        expected: expected.into(),
        policy: Keys::default(),
        remedy: Some(finding.remedy.clone()),
        apply: Method::Leave,
    }
}

/// Whether sessions of that name have a low weight among these.
fn holds_back(classes: &[Class], long: &Suggestion) -> bool {
    let name = |key| (long.key == key).then(|| long.name.as_str().into());
    let identity = Identity {
        database: name("database"),
        role: name("role"),
        application: name("application"),
    };
    let class = classes.iter().find(|class| class.matches(BackendKind::Client, &identity));
    class.is_some_and(|class| class.weight < Weight::PLAIN)
}

/// A policy cannot hold every name, and takes a `*` in an application's for any text.
fn can_be_named(long: &Suggestion) -> bool {
    let facts = Facts::default();
    let mut draft = Draft::new(&facts);
    let list = flow(&json!([{"name": CLASS_NAME, long.key: long.name, "weight": 1}]));
    let read = draft.set("classes", &list).and_then(|()| draft.finish());
    let is_pattern = long.key == "application" && long.name.contains('*');
    !is_pattern && read.is_ok_and(|policy| holds_back(&policy.defaults.classes, long))
}

fn unused_name(classes: &[Class]) -> String {
    let numbered = (2..).map(|number| format!("{CLASS_NAME}-{number}"));
    let mut names = [CLASS_NAME.to_owned()].into_iter().chain(numbered);
    names.find(|name| classes.iter().all(|class| class.name != *name)).unwrap_or_default()
}
