//! The series in Prometheus's formats.

use std::fmt;

use numasteer_model::series::{Sample, Series};
use numasteer_model::status::Status;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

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
struct Encoded(Series, Format);

pub fn render(status: Status, format: Format) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("numasteer");
    for mut series in numasteer_controllers::series(&status) {
        for Sample { cluster, labels, .. } in &mut series.samples {
            let name = cluster.iter().filter(|_| status.has_clusters);
            labels.splice(..0, name.map(|name| ("cluster", name.to_string())));
        }
        if !series.samples.is_empty() {
            registry.register_collector(Box::new(Encoded(series, format)));
        }
    }
    let mut body = String::new();
    text::encode(&mut body, &registry)?;
    Ok(body)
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
            [Sample { labels, value, .. }] if labels.is_empty() => sample(*value, family),
            samples => (samples.iter())
                .try_for_each(|it| sample(it.value, family.encode_family(&it.labels)?)),
        }
    }
}

#[cfg(test)]
mod tests {
    use numasteer_model::NodeId;
    use numasteer_model::poolers::PoolerStatus;
    use numasteer_model::status::ClusterStatus;

    use super::*;

    fn names() -> Vec<String> {
        let name = |metric: Series| {
            format!("numasteer_{}{}", metric.name, if metric.is_counter { "_total" } else { "" })
        };
        numasteer_controllers::series(&Status::default()).into_iter().map(name).collect()
    }

    #[test]
    fn an_unknown_share_is_absent_and_a_known_one_is_given() {
        let mut status = Status::default();
        assert!(
            !render(status.clone(), Format::OpenMetrics)
                .unwrap()
                .contains("numasteer_remote_ratio")
        );
        status.first_mut().remote_share = Some(0.25);
        let body = render(status, Format::OpenMetrics).unwrap();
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
        let mut status = Status::default();
        let (pid, reason) = (Some(numasteer_model::Pid(7)), Some("its rules are stale".into()));
        status.first_mut().poolers =
            vec![PoolerStatus { node: NodeId(0), port: 1, pid, reason, restarts: 0 }];
        let body = render(status, Format::Text).unwrap();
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
        let mut status = Status { clusters: vec![cluster], ..Status::default() };
        assert!(!render(status.clone(), Format::Text).unwrap().contains("cluster="));
        status.has_clusters = true;
        let body = render(status, Format::Text).unwrap();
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
