//! The keys of each section. Reading a file lays its values over what earlier files gave.

pub(super) mod conditions;
pub(super) mod engine;
pub(super) mod host;
pub(super) mod steering;

use std::net::{Ipv4Addr, SocketAddr};

use super::fields::Field;
use super::schema::{self, Form};
use super::values::whole;
use super::yaml::Node;
use super::{MetricsPolicy, Policy, Result};

pub(super) const SECTIONS: &[Field<Policy>] = &[
    Field {
        key: "host",
        doc: "Kernel settings. A key that is left out is a setting left alone.",
        form: Form::Built(schema::host),
        read: |policy, node, reading| host::read(&mut policy.host, node, reading),
    },
    Field {
        key: "engine",
        doc: "Which PostgreSQL, and who runs it.",
        form: Form::Built(|| schema::section(engine::FIELDS)),
        read: |policy, node, reading| {
            reading.section("engine", engine::FIELDS, &mut policy.engine, node)
        },
    },
    Field {
        key: "pools",
        doc: "Where backends run: one pool of CPUs for each node.",
        form: Form::Built(|| schema::section(steering::POOLS)),
        read: |policy, node, reading| {
            reading.section("pools", steering::POOLS, &mut policy.pools, node)
        },
    },
    Field {
        key: "placement",
        doc: "Where the shared segment lives.",
        form: Form::Built(|| schema::section(steering::PLACEMENT)),
        read: |policy, node, reading| {
            reading.section("placement", steering::PLACEMENT, &mut policy.placement, node)
        },
    },
    Field {
        key: "metrics",
        doc: "Prometheus metrics.",
        form: Form::Built(|| schema::section(METRICS)),
        read: |policy, node, reading| {
            reading.section("metrics", METRICS, &mut policy.metrics, node)
        },
    },
];

const METRICS: &[Field<MetricsPolicy>] = &[Field {
    key: "listen",
    doc: "The address that serves /metrics, such as 127.0.0.1:9477. A bare port is on loopback.",
    form: Form::Scalar,
    read: |metrics, node, _| node.or_default(address).map(|listen| metrics.listen = listen),
}];

fn address(node: &Node) -> Result<Option<SocketAddr>> {
    if node.is_off() {
        return Ok(None);
    }
    let text = node.text()?.trim();
    if whole(text).is_some() {
        return Ok(Some((Ipv4Addr::LOCALHOST, node.port()?).into()));
    }
    text.replace("localhost:", "127.0.0.1:").parse().map(Some).map_err(|_| {
        node.at.error(format!("`{text}` is not an address and port, such as 127.0.0.1:9477"))
    })
}
