//! Forecasts from a minute of an imaginary server that nobody steers.

use std::sync::Arc;
use std::time::Duration;

use numasteer_model::activity::{Kind, Session, State};
use numasteer_model::bounds::Bounds;
use numasteer_model::classes::crowding::Look;
use numasteer_model::doctor::ServerEvidence;
use numasteer_model::forecast::{Forecast, Forecaster, Verdict};
use numasteer_model::ids::Oid;
use numasteer_model::observation::{Cluster, Host, Observation};
use numasteer_model::placement::{
    Backend, Connection, Identity, Load, Relation, Subject, Target, Touch,
};
use numasteer_model::policy::{Document, Draft, Facts};
use numasteer_model::recording::{Crowded, Frame, Holding, Page, Survey, Surveys};
use numasteer_model::status::SegmentStatus;
use numasteer_model::topology::{Cache, Topology};
use numasteer_model::{Bytes, ClusterName, CpuId, NodeId, Pid};

use crate::host::Dice;

const SEGMENT: Bytes = Bytes::gib(1024);
const BACKENDS: u32 = 8;
const WAL_REGION: usize = 3;

#[derive(Clone, Copy)]
struct Scene {
    nodes: u32,
    caches: &'static [&'static str],
    databases: u32,
    /// The share of the host's CPUs that it uses.
    load: f64,
    samples_a_second: usize,
    /// The share of a page that its majority holds.
    purity: f64,
    is_on_one_node: bool,
    writes: bool,
    /// The role under which long queries run beside the short ones of `web`.
    long_queries: Option<&'static str>,
    has_classes: bool,
    policy: Option<&'static str>,
    /// Whether its clients are behind a card that hashes.
    has_card: bool,
}

const TWO_TENANTS: Scene = Scene {
    nodes: 2,
    caches: &[],
    databases: 2,
    load: 1.0,
    samples_a_second: 100,
    purity: 1.0,
    is_on_one_node: false,
    writes: false,
    long_queries: None,
    has_classes: false,
    policy: None,
    has_card: false,
};
const ONE_DATABASE: Scene = Scene { databases: 1, ..TWO_TENANTS };

impl Scene {
    fn table(&self, number: u32) -> Relation {
        Relation { database: Oid(1 + number % self.databases), file: Oid(20_000) }
    }

    fn node_of_page(&self, page: usize) -> NodeId {
        NodeId(if self.is_on_one_node { 0 } else { page as u32 % self.nodes })
    }

    fn survey(&self) -> Survey {
        let page = |run: u32, at| {
            let holding = |relation, share: f64| Holding {
                relation,
                in_use: true,
                claim: (1000.0 * share) as u32,
            };
            let (most, rest) = (self.table(run), self.table(run + 1));
            let holds = vec![holding(most, self.purity), holding(rest, 1.0 - self.purity)];
            Page { node: Some(self.node_of_page(at)), holds }
        };
        Survey::Pages((0..16).map(|run| (0..8).map(|at| page(run, at)).collect()).collect())
    }

    fn queries(&self) -> Survey {
        let session = |look: u64, pid: u32| {
            let long = self.long_queries.filter(|_| pid > 0);
            let identity =
                Identity { role: Some(long.unwrap_or("web").into()), ..Identity::default() };
            let began = std::time::Duration::from_secs(long.map_or(look, |_| 0));
            let statement_start = Some(std::time::UNIX_EPOCH + began);
            let idle = Session::new(Pid(pid), Kind::Client);
            (Pid(pid), Session { identity, statement_start, state: State::Active, ..idle })
        };
        let look = |look| (0..BACKENDS).map(|pid| session(look, pid)).collect::<Look>();
        let found = Crowded::find(&Vec::from_iter((0..11).map(look)), 4 * self.nodes as usize);
        Survey::Queries(found.map(|it| Crowded { has_classes: self.has_classes, ..it }))
    }

    fn observe(&self, second: u64, dice: &mut Dice) -> Observation {
        let topology = Arc::new(Topology::uniform(self.nodes, 4, Bytes::gib(4096)));
        let running = self.load * f64::from(4 * self.nodes) / f64::from(BACKENDS);
        let backend = |pid| Backend {
            pid: Pid(pid),
            identity: Identity {
                database: Some(format!("db{}", self.table(pid).database).into()),
                ..Identity::default()
            },
            leader: None,
            pooler: None,
            born_on: None,
            load: Load { running, waiting: 0.0 },
        };
        let touch = |count: usize| {
            let pid = dice.below(BACKENDS as usize) as u32;
            let target = match self.writes && count.is_multiple_of(20) {
                true => Target::Shared(Some(WAL_REGION)),
                false => Target::Data(Subject::Relation(self.table(pid))),
            };
            let cpu_node = NodeId(dice.below(self.nodes as usize) as u32);
            Touch { pid: Pid(pid), cpu_node, memory_node: self.node_of_page(dice.below(8)), target }
        };
        let mut cluster = Cluster {
            bounds: Bounds { cpus: topology.online_cpus(), memory: None },
            backends: (0..BACKENDS).map(backend).collect(),
            touches: (0..self.samples_a_second).map(touch).collect(),
            segment_bytes: SEGMENT,
            can_move_pages: true,
            census: (0..8).map(|at| Some(Subject::Relation(self.table(at)))).collect(),
            remote_share: Some(1.0 - 1.0 / f64::from(self.nodes)),
            wal_region: Some(WAL_REGION),
            ..Cluster::default()
        };
        for pid in (0..BACKENDS).filter(|_| self.has_card) {
            let arrives_on = CpuId(pid * self.nodes * 4 / BACKENDS);
            let runs_on = CpuId(dice.below(4 * self.nodes as usize) as u32);
            cluster.connections.insert(Pid(pid), Connection { arrives_on, runs_on, packets: 5e3 });
        }
        for page in 0..8 {
            *cluster.segment_on.entry(self.node_of_page(page)).or_default() += Bytes(SEGMENT.0 / 8);
        }
        let cache = |cpus: &&str| Cache { cpus: cpus.parse().unwrap(), size_bytes: None };
        let host = Host {
            room: topology.nodes.iter().map(|node| (node.id, Bytes::gib(2048))).collect(),
            caches: self.caches.iter().map(cache).collect(),
            topology,
            ..Host::default()
        };
        let clusters = [(ClusterName::like("main"), cluster)].into();
        Observation { at: Duration::from_secs(second), host, clusters, ..Observation::default() }
    }

    fn forecast(&self) -> Forecast {
        let policy = self.policy.map(|yaml| {
            let facts = Facts { nodes: self.nodes as usize, ..Facts::default() };
            let mut draft = Draft::new(&facts);
            draft.merge(&Document::parse("policy.yaml", yaml).unwrap()).unwrap();
            draft.finish().unwrap()
        });
        let (mut forecaster, mut dice) = (Forecaster::new(policy), Dice(1));
        let mut surveys = [self.survey(), self.queries()].into_iter();
        for second in 0..70 {
            let frame = Frame { observation: self.observe(second, &mut dice), ..Frame::default() };
            let survey = surveys.next().map(|survey| (ClusterName::like("main"), survey));
            forecaster.add(frame, Surveys::from_iter(survey));
        }
        forecaster.finish().remove(0)
    }

    /// The remote share afterwards, and the share of the segment that moves.
    #[track_caller]
    fn expect(&self, verdict: Verdict, remote: f64, moving: f64) -> Forecast {
        let forecast = self.forecast();
        let moved = forecast.move_bytes.map(|bytes| bytes.0 as f64 / SEGMENT.0 as f64);
        let is_near =
            |found: Option<f64>, wanted: f64| found.is_some_and(|it| (it - wanted).abs() < 0.02);
        let agrees = is_near(forecast.expected_remote_share, remote) && is_near(moved, moving);
        assert!(forecast.verdict == verdict && agrees, "{forecast:?}");
        forecast
    }
}

fn notes(forecast: &Forecast, words: &str) -> bool {
    forecast.notes.iter().any(|note| note.contains(words))
}

#[test]
fn tenants_separate_as_far_as_their_pages_do() {
    let apart = TWO_TENANTS.expect(Verdict::WouldHelp, 0.0, 0.5);
    assert_eq!(apart.policy.as_deref(), Some("placement: {strategy: adaptive}\n"));
    // The default budget moves a whole segment in ten minutes.
    assert_eq!(apart.move_seconds.map(f64::round), Some(300.0));
    let mixed = Scene { purity: 0.7, ..TWO_TENANTS }.expect(Verdict::WouldHelp, 0.3, 0.5);
    assert!(notes(&mixed, "engine.prewarm") && !notes(&apart, "engine.prewarm"));
    Scene { purity: 0.52, ..TWO_TENANTS }.expect(Verdict::NothingToGain, 0.5, 0.0);
}

#[test]
fn one_database_gains_from_being_with_its_packets_by_node_or_by_cache() {
    let by_node = Scene { has_card: true, ..ONE_DATABASE };
    let by_cache = Scene { nodes: 1, caches: &["0-1", "2-3"], ..by_node };
    for (scene, remote, more) in [(by_node, 0.5, ""), (by_cache, 0.0, "pools: {by: cache}\n")] {
        let forecast = scene.expect(Verdict::WouldHelp, remote, 0.0);
        let away = [forecast.away_from_packets_share, forecast.expected_away_from_packets_share];
        assert_eq!(away.map(|share| (10.0 * share.unwrap()).round()), [5.0, 0.0]);
        let policy = format!("placement: {{strategy: adaptive, steer_packets: on}}\n{more}");
        assert_eq!(forecast.policy, Some(policy));
    }
}

#[test]
fn a_light_load_is_confined_though_a_daemon_would_wait_longer_than_it_was_watched() {
    Scene { nodes: 4, load: 0.05, ..ONE_DATABASE }.expect(Verdict::WouldHelp, 0.0, 0.75);
}

#[test]
fn one_saturated_database_gains_nothing_unless_its_readers_can_use_a_standby() {
    let reading = ONE_DATABASE.expect(Verdict::NothingToGain, 0.5, 0.0);
    let writing = Scene { writes: true, ..ONE_DATABASE }.expect(Verdict::NothingToGain, 0.5, 0.0);
    assert!(notes(&reading, "standby_of") && !notes(&writing, "standby_of"));
    let policy = Some("clusters: {main: {}, reads: {engine: {standby_of: main, port: 5433}}}");
    let copied = Scene { policy, ..ONE_DATABASE }.expect(Verdict::WouldHelp, 0.0, 0.5);
    assert!(copied.reason.starts_with("a standby would take node 1"));
}

#[test]
fn moves_that_gain_nothing_are_counted_only_under_a_policy_that_was_asked_about() {
    let lopsided = Scene { is_on_one_node: true, ..ONE_DATABASE };
    assert!(notes(&lopsided.expect(Verdict::NothingToGain, 0.5, 0.0), "would still move 512 GB"));
    let policy = Some("placement: {strategy: interleave}");
    Scene { policy, ..lopsided }.expect(Verdict::NothingToGain, 0.5, 0.5);
    let policy = Some("placement: {strategy: off}");
    Scene { policy, ..TWO_TENANTS }.expect(Verdict::NothingToGain, 0.5, 0.0);
}

#[test]
fn one_node_gains_only_from_several_caches_and_several_tenants() {
    let (one_cache, two_caches) = (&["0-3"][..], &["0-1", "2-3"][..]);
    Scene { nodes: 1, caches: one_cache, ..TWO_TENANTS }.expect(Verdict::NothingToGain, 0.0, 0.0);
    Scene { nodes: 1, caches: two_caches, ..ONE_DATABASE }.expect(Verdict::NothingToGain, 0.0, 0.0);
    let apart = Scene { nodes: 1, caches: two_caches, ..TWO_TENANTS };
    assert!(apart.expect(Verdict::WouldHelp, 0.0, 0.0).policy.unwrap().contains("{by: cache}"));
}

#[test]
fn long_queries_get_a_class_if_a_name_tells_them_from_the_short_ones() {
    const CLASS: &str = "weights: on\nclasses: [{name: long-queries, role: \"bi\", weight: 1}]\n";
    let crowded = Scene { nodes: 1, long_queries: Some("bi"), ..ONE_DATABASE };
    assert_eq!(crowded.expect(Verdict::WouldHelp, 0.0, 0.0).policy.as_deref(), Some(CLASS));
    Scene { policy: Some(CLASS), ..crowded }.expect(Verdict::WouldHelp, 0.0, 0.0);
    let policy = Some("classes: [{name: other, role: web, weight: 1}]");
    assert!(notes(&Scene { policy, ..crowded }.expect(Verdict::NothingToGain, 0.0, 0.0), "lacks"));
    let alike = Scene { long_queries: Some("web"), ..crowded };
    assert!(notes(&alike.expect(Verdict::NothingToGain, 0.0, 0.0), "application_name"));
    let both =
        Scene { long_queries: Some("bi"), ..TWO_TENANTS }.expect(Verdict::WouldHelp, 0.0, 0.5);
    assert_eq!(both.policy, Some(format!("placement: {{strategy: adaptive}}\n{CLASS}")));
}

#[test]
fn a_class_is_not_offered_as_a_list_that_would_replace_the_operators() {
    let scene = Scene { nodes: 1, long_queries: Some("bi"), has_classes: true, ..ONE_DATABASE };
    let forecast = scene.expect(Verdict::WouldHelp, 0.0, 0.0);
    assert_eq!(forecast.policy.as_deref(), Some("weights: on\n"));
    assert!(notes(&forecast, "among the policy's `classes`: {name: long-queries, role: \"bi\""));
}

#[test]
fn one_node_gains_from_huge_pages_unless_its_segment_is_small_or_has_them() {
    let with = |size_bytes, huge_pages| {
        let segment = SegmentStatus { size_bytes, page_size_bytes: Bytes::kib(4), huge_pages };
        let server = ServerEvidence { segment: Some(segment), ..ServerEvidence::default() };
        let mut forecast = Scene { nodes: 1, ..ONE_DATABASE }.forecast();
        server.small_pages().into_iter().for_each(|small| forecast.add_huge_pages(small, None));
        forecast
    };
    let large = with(Bytes::gib(8), false);
    assert_eq!(large.verdict, Verdict::WouldHelp);
    assert!(large.policy.unwrap().contains("hugepages: transparent"));
    let expected = large.huge_pages.unwrap().expected;
    assert!(expected.contains("not measured here") && expected.contains("up to 16"), "{expected}");
    assert_eq!(with(Bytes::mib(140), false).verdict, Verdict::NothingToGain);
    assert_eq!(with(Bytes::gib(8), true).verdict, Verdict::NothingToGain);
}

#[test]
fn what_cannot_be_known_has_a_reason_and_no_figures() {
    for (scene, words) in [
        (Scene { load: 0.0, samples_a_second: 0, ..TWO_TENANTS }, "idle"),
        (Scene { samples_a_second: 0, ..TWO_TENANTS }, "could be sampled"),
        (Scene { samples_a_second: 1, ..TWO_TENANTS }, "only 70 buffer accesses"),
        (Scene { policy: Some("clusters: {other: {}}"), ..TWO_TENANTS }, "no cluster `main`"),
    ] {
        let forecast = scene.forecast();
        let figures = (forecast.expected_remote_share, forecast.move_bytes);
        assert!(forecast.verdict == Verdict::Unknown && figures == (None, None), "{forecast:?}");
        assert!(forecast.reason.contains(words), "{forecast:?}");
    }
}
