//! The poolers' series and facts.

use numasteer_model::facts::Fact;
use numasteer_model::history::EventKind;
use numasteer_model::poolers::PoolerStatus;
use numasteer_model::series::{Series, counter, gauge};
use numasteer_model::status::ClusterStatus;

pub fn series(ClusterStatus { poolers, .. }: &ClusterStatus) -> Vec<Series> {
    let each =
        |value: fn(&PoolerStatus) -> f64| poolers.iter().map(move |it| (it.node, Some(value(it))));
    vec![
        gauge("pooler_up", "Whether the node's pooler runs.")
            .by_node(each(|it| it.pid.is_some().into())),
        gauge("pooler_accepting", "Whether the node's pooler runs and lets new clients in.")
            .by_node(each(|it| it.is_accepting().into())),
        counter("pooler_restarts", "Restarts of the node's pooler.")
            .by_node(each(|it| it.restarts.into())),
    ]
}

pub fn facts(ClusterStatus { poolers, .. }: &ClusterStatus) -> Vec<Fact> {
    let fact = |pooler: &PoolerStatus| {
        let whom = if pooler.is_accepting() { "clients" } else { "no new client" };
        Fact::new(EventKind::Engine, format!("the pooler of node {} lets {whom} in", pooler.node))
    };
    poolers.iter().map(fact).collect()
}
