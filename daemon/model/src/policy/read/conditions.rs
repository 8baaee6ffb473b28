//! The `if` of a conditional section.

use crate::policy::fields::{Field, Reading, unknown_key};
use crate::policy::schema::{self, Form};
use crate::policy::yaml::Node;
use crate::policy::{Facts, Result};

const ARCHITECTURES: &[&str] = &[
    "x86_64",
    "amd64",
    "aarch64",
    "arm64",
    "ppc64le",
    "ppc64el",
    "ppc64",
    "s390x",
    "riscv64",
    "loongarch64",
    "i686",
    "armv7l",
    "ia64",
];

/// Each test clears the flag when it fails.
pub const FIELDS: &[Field<bool>] = &[
    Field {
        key: "nodes",
        doc: "The number of nodes that have CPUs: a number, or `at_least` and `at_most`.",
        form: Form::Built(schema::bounds),
        read: |holds, node, reading| {
            let nodes = reading.facts.nodes as u64;
            within(node, nodes, |bound| bound.number(0, 65_536)).map(|v| *holds &= v)
        },
    },
    Field {
        key: "memory",
        doc: "The host's memory (MemTotal): `at_least` and `at_most`, as sizes.",
        form: Form::Built(schema::bounds),
        read: |holds, node, Reading { facts, .. }| {
            if !node.is_map() {
                return Err(node.at.error("memory is never exact: give `at_least` or `at_most`"));
            }
            within(node, facts.memory.0, |bound| Ok(bound.size(facts)?.0)).map(|v| *holds &= v)
        },
    },
    Field {
        key: "arch",
        doc: "The architecture as `uname -m` prints it, or a list of them.",
        form: Form::Values,
        read: |holds, node, reading| architecture(node, reading.facts).map(|v| *holds &= v),
    },
    Field {
        key: "virtual",
        doc: "Whether the host is a virtual machine.",
        form: Form::Scalar,
        read: |holds, node, reading| node.switch().map(|v| *holds &= v == reading.facts.is_virtual),
    },
];

fn within(node: &Node, actual: u64, read: impl Fn(&Node) -> Result<u64>) -> Result<bool> {
    if !node.is_map() {
        return Ok(read(node)? == actual);
    }
    node.entries()?.iter().try_fold(true, |holds, entry| match &*entry.key {
        "at_least" => Ok(holds & (actual >= read(&entry.node)?)),
        "at_most" => Ok(holds & (actual <= read(&entry.node)?)),
        _ => Err(unknown_key("if", entry, ["at_least", "at_most"].into_iter())),
    })
}

fn architecture(node: &Node, facts: &Facts) -> Result<bool> {
    if node.items().is_empty() {
        return Err(node.at.error("a value is missing"));
    }
    node.items().iter().try_fold(false, |found, item| {
        let name = match item.choice(ARCHITECTURES)? {
            "amd64" => "x86_64",
            "arm64" => "aarch64",
            "ppc64el" => "ppc64le",
            name => name,
        };
        Ok(found || facts.arch.as_deref() == Some(name))
    })
}
