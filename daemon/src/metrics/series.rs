//! The metrics. Labels hold node ids, fixed words and the names of clusters and classes, never one
//! from inside a database, so the number of series is bounded. What is unknown is left out, never 0.

use std::fmt;

use numasteer_model::classes::ClassStatus;
use numasteer_model::protocol::{ClusterStatus, HostState, Overview};
use numasteer_model::status::{EngineState, Pinning, PoolStatus, Report, Shape};
use numasteer_model::{Bytes, NodeId};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use serde::Serialize;

type Labels = Vec<(&'static str, String)>;

/// They differ in a counter's `HELP` and `TYPE`, where only `Text` has the `_total`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    OpenMetrics,
    Text,
}

impl Format {
    pub fn content_type(self) -> &'static str {
        match self {
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
            Self::Text => "text/plain; version=0.0.4; charset=utf-8",
        }
    }
}

#[derive(Debug)]
struct Encoded(Metric, Format);

#[derive(Debug)]
struct Metric {
    name: &'static str,
    help: &'static str,
    is_counter: bool,
    samples: Vec<(Labels, f64)>,
}

pub fn render(overview: Overview, format: Format) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("numasteer");
    for metric in all(&overview).filter(|metric| !metric.samples.is_empty()) {
        registry.register_collector(Box::new(Encoded(metric, format)));
    }
    let mut body = String::new();
    text::encode(&mut body, &registry)?;
    Ok(body)
}

fn all(overview: &Overview) -> impl Iterator<Item = Metric> {
    let Overview { status, has_clusters, clusters, .. } = overview;
    let only = ClusterStatus {
        paused: status.paused,
        report: status.report.clone(),
        ..clusters.first().cloned().unwrap_or_default()
    };
    let mut metrics = of_cluster(&only);
    if *has_clusters {
        metrics.iter_mut().for_each(|metric| metric.samples.clear());
        for cluster in clusters {
            for (all, its) in metrics.iter_mut().zip(of_cluster(cluster)) {
                let label = || [("cluster", cluster.name.to_string())].into_iter();
                all.samples.extend(
                    its.samples
                        .into_iter()
                        .map(|(rest, value)| (label().chain(rest).collect(), value)),
                );
            }
        }
    }
    daemon(overview).into_iter().chain(metrics)
}

fn of_cluster(cluster: &ClusterStatus) -> Vec<Metric> {
    let ClusterStatus { paused, standby, report, .. } = cluster;
    let standby = standby.as_ref();
    let own = vec![
        gauge("paused", "Whether steering is paused.").flag(*paused),
        gauge("limitations", "Things that status lists as not possible here.")
            .count(report.limitations.len()),
        gauge("standby_takes_readers", "Whether the standby is sent new readers.")
            .value(standby.map(|it| f64::from(it.takes_readers))),
        gauge(
            "standby_lag_seconds",
            "For how long the standby has lacked some of the primary's WAL.",
        )
        .value(standby.and_then(|it| it.lag_seconds)),
        gauge("standby_lag_bytes", "WAL that the standby has yet to replay.")
            .value(standby.and_then(|it| it.lag_bytes).map(bytes)),
    ];
    [own, engine(report), locality(report), pools(report), classes(cluster)]
        .into_iter()
        .flatten()
        .collect()
}

fn classes(ClusterStatus { classes, weights, .. }: &ClusterStatus) -> Vec<Metric> {
    let each = |value: fn(&ClassStatus) -> Option<f64>| {
        classes.iter().map(move |class| (vec![("class", class.name.clone())], value(class)))
    };
    vec![
        gauge("classes_in_force", "Whether the classes' backends have their weights.")
            .value(classes.first().map(|_| f64::from(weights.by.is_some()))),
        gauge("class_weight", "The class's CPU weight.")
            .samples(each(|it| Some(it.weight.0.into()))),
        gauge("class_backends", "Processes in the class.")
            .samples(each(|it| it.backends.map(|count| count as f64))),
        gauge("class_lifted_backends", "Those that have more weight, because others need them.")
            .samples(each(|it| it.backends.map(|_| it.lifted as f64))),
        counter("class_cpu_seconds", "CPU time that the class has used.")
            .samples(each(|it| it.cpu_seconds)),
        counter("class_cpu_wait_seconds", "Time that the class has waited for a CPU.")
            .samples(each(|it| it.cpu_wait_seconds)),
    ]
}

fn daemon(Overview { status, clusters, .. }: &Overview) -> Vec<Metric> {
    use HostState::*;
    let pins_of_clusters =
        clusters.iter().flat_map(|it| &it.pins).filter(|it| !status.pins.contains(it));
    let nodes = || status.report.nodes.iter();
    let host = &status.host;
    vec![
        gauge("build_info", "The daemon's release.")
            .samples([(vec![("version", status.version.clone())], Some(1.0))]),
        gauge("policy_load_failed", "Whether the policy files were refused at the last reload.")
            .flag(status.last_reload_error.is_some()),
        gauge("overrides", "Overrides and pins in force.")
            .count(status.overrides.len() + status.pins.len() + pins_of_clusters.count()),
        gauge("host_state", "The state of the host settings.").one_of(
            "state",
            [Unmanaged, Applied, Failed, RolledBack],
            host.state,
        ),
        gauge("host_drifted_settings", "Settings that changed after they were applied.")
            .value((host.state == Applied).then_some(host.drift.len() as f64)),
        counter("host_corrections", "Times that drift was corrected.")
            .value(host.corrections as f64),
        counter("move_failed_pages", "Pages that the kernel refused to move.")
            .value(status.report.placement.batches.failed_pages as f64),
        gauge("node_busy_ratio", "The node's CPU time in use, by any process.")
            .by_node(nodes().map(|node| (node.id, node.busy))),
        gauge("node_free_bytes", "The node's free memory.")
            .by_node(nodes().map(|node| (node.id, node.free_bytes.map(bytes)))),
    ]
}

fn engine(report: &Report) -> Vec<Metric> {
    use EngineState as State;
    let states = [
        State::None,
        State::Stopped,
        State::Starting,
        State::Prewarming,
        State::Running,
        State::Stopping,
        State::Failed,
    ];
    let (engine, segment) = (&report.engine, report.segment.as_ref());
    let poolers = || report.poolers.iter();
    vec![
        gauge("engine_state", "The engine's state.").one_of("state", states, engine.state),
        counter("engine_restarts", "Restarts of a launched engine that had died.")
            .value(f64::from(engine.restarts)),
        gauge("engine_pending_restart", "Policy keys that wait for an engine restart.")
            .count(engine.pending_restart.len()),
        gauge("segment_bytes", "The size of the shared segment.")
            .value(segment.map(|segment| bytes(segment.size_bytes))),
        gauge("segment_page_bytes", "The segment's page size.")
            .value(segment.map(|segment| bytes(segment.page_size_bytes))),
        gauge("pooler_up", "Whether the node's pooler runs.")
            .by_node(poolers().map(|pooler| (pooler.node, Some(f64::from(pooler.pid.is_some()))))),
        gauge("pooler_accepting", "Whether the node's pooler runs and lets new clients in.")
            .by_node(
                poolers()
                    .map(|it| (it.node, Some(f64::from(it.pid.is_some() && it.reason.is_none())))),
            ),
        counter("pooler_restarts", "Restarts of the node's pooler.")
            .by_node(poolers().map(|pooler| (pooler.node, Some(f64::from(pooler.restarts))))),
    ]
}

fn locality(report: &Report) -> Vec<Metric> {
    use Shape::*;
    let placement = &report.placement;
    let accesses = report.accesses.iter().map(|pair| {
        let (from, to) = (pair.cpu_node.to_string(), pair.memory_node.to_string());
        (vec![("cpu_node", from), ("memory_node", to)], Some(pair.share))
    });
    vec![
        gauge("remote_ratio", "Sampled time on buffer pages of another node; not DRAM traffic.")
            .value(report.remote_share),
        gauge("remote_segment_ratio", "Sampled time on another node's part of the whole segment.")
            .value(report.remote_share_all),
        gauge("remote_floor_ratio", "The lowest remote ratio that moving pages can reach.")
            .value(report.remote_share_floor),
        gauge("private_local_ratio", "Sampled private pages on their backend's node.")
            .value(report.private_local_share),
        gauge("access_ratio", "Buffer accesses from node to node.").samples(accesses),
        gauge("placement_shape", "How the segment is laid out.").one_of(
            "shape",
            [Unmanaged, Interleaved, Confined, Partitioned],
            placement.shape,
        ),
        gauge("placement_settled", "Whether nothing is left to move.").flag(placement.settled),
        gauge("placement_pinning", "Whether backends are held in their pools.")
            .flag(placement.pinning != Pinning::None),
        counter("moved_bytes", "Memory that the kernel confirmed moving.")
            .value(bytes(report.moved_bytes)),
    ]
}

fn pools(report: &Report) -> Vec<Metric> {
    // Under `pools.by: cache` a node has several, which are numbered in their order.
    let labels = |at: usize| {
        let node = report.pools[at].node;
        let on_node = |pools: &[PoolStatus]| pools.iter().filter(|it| it.node == node).count();
        let cache = (on_node(&report.pools) > 1).then(|| on_node(&report.pools[..at]));
        let cache = cache.map(|number| ("cache", number.to_string()));
        [("node", node.to_string())].into_iter().chain(cache).collect()
    };
    let each = |value: fn(&PoolStatus) -> Option<f64>| {
        report.pools.iter().enumerate().map(move |(at, pool)| (labels(at), value(pool)))
    };
    vec![
        gauge("node_segment_bytes", "The part of the segment on the node.")
            .by_node(report.nodes.iter().map(|node| (node.id, node.segment_bytes.map(bytes)))),
        gauge("pool_cpus", "CPUs in the pool.").samples(each(|pool| Some(pool.cpus.len() as f64))),
        gauge("pool_backends", "Backends held in the pool or, without pinning, last run there.")
            .samples(each(|pool| pool.running.map(|_| pool.pids.len() as f64))),
        gauge("pool_running_cpus", "CPUs' worth of time that the pool's backends ran.")
            .samples(each(|pool| pool.running)),
        gauge("pool_waiting_cpus", "CPUs' worth of time that the pool's backends waited to run.")
            .samples(each(|pool| pool.waiting)),
    ]
}

fn bytes(size: Bytes) -> f64 {
    size.0 as f64
}

fn gauge(name: &'static str, help: &'static str) -> Metric {
    Metric { name, help, is_counter: false, samples: Vec::new() }
}

fn counter(name: &'static str, help: &'static str) -> Metric {
    Metric { is_counter: true, ..gauge(name, help) }
}

impl Metric {
    fn samples(mut self, samples: impl IntoIterator<Item = (Labels, Option<f64>)>) -> Self {
        let known = samples.into_iter().filter_map(|(labels, value)| Some((labels, value?)));
        self.samples.extend(known);
        self
    }

    fn value(self, value: impl Into<Option<f64>>) -> Self {
        self.samples([(Labels::new(), value.into())])
    }

    fn flag(self, is_set: bool) -> Self {
        self.value(f64::from(is_set))
    }

    fn count(self, count: usize) -> Self {
        self.value(count as f64)
    }

    fn by_node(self, values: impl Iterator<Item = (NodeId, Option<f64>)>) -> Self {
        self.samples(values.map(|(node, value)| (vec![("node", node.to_string())], value)))
    }

    /// One series a choice, spelt as in JSON; the current one is 1.
    fn one_of<T: Serialize + PartialEq>(
        self,
        label: &'static str,
        choices: impl IntoIterator<Item = T>,
        current: T,
    ) -> Self {
        self.samples(choices.into_iter().filter_map(|choice| {
            let word = serde_json::to_value(&choice).ok()?.as_str()?.to_owned();
            Some((vec![(label, word)], Some(f64::from(choice == current))))
        }))
    }
}

impl Collector for Encoded {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Self(metric, format) = self;
        let kind = if metric.is_counter { MetricType::Counter } else { MetricType::Gauge };
        let named_total = metric.is_counter && *format == Format::Text;
        let name = format!("{}{}", metric.name, if named_total { "_total" } else { "" });
        let mut family = encoder.encode_descriptor(&name, metric.help, None, kind)?;
        // A counter's sample adds the `_total` itself.
        let sample = |value: f64, encoder: MetricEncoder| match metric.is_counter && !named_total {
            true => ConstCounter::new(value).encode(encoder),
            false => ConstGauge::new(value).encode(encoder),
        };
        match &metric.samples[..] {
            [(labels, value)] if labels.is_empty() => sample(*value, family),
            samples => (samples.iter())
                .try_for_each(|(labels, value)| sample(*value, family.encode_family(labels)?)),
        }
    }
}

#[cfg(test)]
mod tests {
    use numasteer_model::poolers::PoolerStatus;

    use super::*;

    fn names() -> Vec<String> {
        let name = |metric: Metric| {
            format!("numasteer_{}{}", metric.name, if metric.is_counter { "_total" } else { "" })
        };
        all(&Overview::default()).map(name).collect()
    }

    #[test]
    fn an_unknown_share_is_absent_and_a_known_one_is_given() {
        let mut overview = Overview::default();
        assert!(
            !render(overview.clone(), Format::OpenMetrics)
                .unwrap()
                .contains("numasteer_remote_ratio")
        );
        overview.status.report.remote_share = Some(0.25);
        let body = render(overview, Format::OpenMetrics).unwrap();
        for line in [
            "numasteer_remote_ratio 0.25",
            "numasteer_engine_state{state=\"none\"} 1.0",
            "numasteer_moved_bytes_total 0.0",
        ] {
            assert!(body.lines().any(|sample| sample == line), "no {line} in\n{body}");
        }
        assert!(body.ends_with("# EOF\n"));
    }

    #[test]
    fn a_running_pooler_that_lets_nobody_in_is_up_but_not_accepting() {
        let mut overview = Overview::default();
        let (pid, reason) = (Some(numasteer_model::Pid(7)), Some("its rules are stale".into()));
        overview.status.report.poolers =
            vec![PoolerStatus { node: NodeId(0), port: 1, pid, reason, restarts: 0 }];
        let body = render(overview, Format::Text).unwrap();
        for sample in ["pooler_up{node=\"0\"} 1.0", "pooler_accepting{node=\"0\"} 0.0"] {
            assert!(body.contains(sample), "no {sample} in\n{body}");
        }
    }

    #[test]
    fn a_clusters_name_is_a_label_only_under_clusters_and_stays_text() {
        let cluster = ClusterStatus {
            name: r#"a"}\ b"#.parse().unwrap(),
            paused: true,
            ..Default::default()
        };
        let mut overview = Overview { clusters: vec![cluster], ..Overview::default() };
        assert!(!render(overview.clone(), Format::Text).unwrap().contains("cluster="));
        overview.has_clusters = true;
        let body = render(overview, Format::Text).unwrap();
        assert!(body.contains(r#"numasteer_paused{cluster="a\"}\\ b"} 1.0"#), "{body}");
    }

    #[test]
    fn the_manual_has_every_metric_and_the_alerts_use_no_other() {
        let names = names();
        let manual = include_str!("../../../docs/metrics.md");
        for name in &names {
            assert!(manual.contains(&format!("`{name}`")), "{name} is not documented");
        }
        let words = include_str!("../../../units/alerts.yaml")
            .split(|c: char| !c.is_ascii_lowercase() && c != '_');
        for used in words.filter(|word| word.starts_with("numasteer_")) {
            assert!(names.iter().any(|name| name == used), "an alert uses {used}");
        }
    }
}
