//! The standby's series and facts.

use numasteer_model::facts::Fact;
use numasteer_model::history::EventKind;
use numasteer_model::series::{Series, bytes, gauge};
use numasteer_model::status::ClusterStatus;

pub fn series(ClusterStatus { standby, .. }: &ClusterStatus) -> Vec<Series> {
    let standby = standby.as_ref();
    vec![
        gauge("standby_takes_readers", "Whether the standby is sent new readers.")
            .value(standby.map(|it| f64::from(it.takes_readers))),
        gauge(
            "standby_lag_seconds",
            "For how long the standby has lacked some of the primary's WAL.",
        )
        .value(standby.and_then(|it| it.lag_seconds)),
        gauge("standby_lag_bytes", "WAL that the standby has yet to replay.")
            .value(standby.and_then(|it| it.lag_bytes).map(bytes)),
    ]
}

pub fn facts(ClusterStatus { standby, .. }: &ClusterStatus) -> Vec<Fact> {
    let readers = standby.iter().map(|it| if it.takes_readers { "readers" } else { "no readers" });
    readers.map(|it| Fact::new(EventKind::Engine, format!("the standby takes {it}"))).collect()
}
