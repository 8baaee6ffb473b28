//! A sweep over client counts: what is saved of it, and what follows from that.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::curve::{COLLAPSE_SHARE, Curve};
use super::runs::{Spread, TwoModes, median};
use super::waits::{RankedWait, WaitProfile};
use crate::topology::Topology;

const FORMAT: &str = "numasteer-sweep";
const VERSION: u32 = 1;

/// Only what was measured. Conclusions are drawn again whenever it is read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sweep {
    format: String,
    version: u32,
    pub unix_time: u64,
    pub workload: Workload,
    pub environment: Environment,
    pub points: Vec<Point>,
    /// What was left out or could not be recorded, and why.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    /// A built-in workload's name, or `script`.
    pub name: String,
    /// The user's own pgbench script.
    pub script: Option<String>,
    pub protocol: String,
    pub scale: u32,
    pub run_seconds: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Environment {
    /// The kernel, the processor and the host settings that bear on speed.
    pub host: BTreeMap<String, String>,
    /// The parts of [`Topology`] that tell two machines apart.
    pub topology: BTreeMap<String, String>,
    /// Physical cores.
    pub cores: Option<u32>,
    /// The policy in force, by dotted key; empty without a daemon.
    pub policy: BTreeMap<String, String>,
    /// The server's version, and its settings that are not at their defaults.
    pub server: BTreeMap<String, String>,
}

/// How clients reach the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    Direct,
    Pooled,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub route: Route,
    pub clients: u32,
    pub runs: Vec<Run>,
    pub waits: WaitProfile,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub tps: f64,
    pub p99_ms: Option<f64>,
    /// Serialization failures and deadlocks.
    pub failed: u64,
}

/// What one route's points show.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Findings {
    pub route: Route,
    #[serde(flatten)]
    pub curve: Curve,
    /// In rising order of clients.
    pub rows: Vec<Row>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Row {
    pub clients: u32,
    pub tps: Spread,
    /// Throughput over that of one client; `None` if one client was not tried.
    pub scaling: Option<f64>,
    pub p99_ms: Option<f64>,
    pub failed: u64,
    pub two_modes: Option<TwoModes>,
    pub waits: Vec<RankedWait>,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("not a result of `bench sweep`")]
    NotASweep,
    #[error("format {0} is from a newer numasteer; this one reads up to {VERSION}")]
    TooNew(u64),
    #[error("a damaged result: {0}")]
    Damaged(serde_json::Error),
}

impl Sweep {
    pub fn new(unix_time: u64, workload: Workload, environment: Environment) -> Self {
        let (format, version) = (FORMAT.into(), VERSION);
        Self { format, version, unix_time, workload, environment, points: vec![], notes: vec![] }
    }

    pub fn from_json(text: &str) -> Result<Self, ReadError> {
        let json: serde_json::Value = match serde_json::from_str(text) {
            Ok(json) => json,
            Err(error) if text.contains(FORMAT) => return Err(ReadError::Damaged(error)),
            Err(_) => return Err(ReadError::NotASweep),
        };
        match json["version"].as_u64() {
            _ if json["format"] != FORMAT => Err(ReadError::NotASweep),
            Some(version) if version > VERSION.into() => Err(ReadError::TooNew(version)),
            _ => serde_json::from_value(json).map_err(ReadError::Damaged),
        }
    }

    /// The point for this route and count, which is added if it is new.
    pub fn point_mut(&mut self, route: Route, clients: u32) -> &mut Point {
        let known = self.points.iter().position(|at| (at.route, at.clients) == (route, clients));
        let index = known.unwrap_or_else(|| {
            self.points.push(Point { route, clients, runs: vec![], waits: WaitProfile::default() });
            self.points.len() - 1
        });
        &mut self.points[index]
    }

    pub fn findings(&self) -> Vec<Findings> {
        [Route::Direct, Route::Pooled].into_iter().filter_map(|route| self.along(route)).collect()
    }

    fn along(&self, route: Route) -> Option<Findings> {
        let points = || self.points.iter().filter(|point| point.route == route);
        let alone =
            points().find(|point| point.clients == 1).and_then(|point| median(&point.tps()));
        let mut rows: Vec<Row> = points().filter_map(|point| point.row(alone)).collect();
        rows.sort_by_key(|row| row.clients);
        let curve = Curve::of(&rows.iter().map(|row| (row.clients, row.tps)).collect::<Vec<_>>())?;
        Some(Findings { route, curve, rows })
    }
}

impl Point {
    pub fn tps(&self) -> Vec<f64> {
        self.runs.iter().map(|run| run.tps).collect()
    }

    fn row(&self, one_client_tps: Option<f64>) -> Option<Row> {
        let tps = Spread::of(&self.tps())?;
        Some(Row {
            clients: self.clients,
            tps,
            scaling: one_client_tps.filter(|alone| *alone > 0.0).map(|alone| tps.median / alone),
            p99_ms: median(&self.runs.iter().filter_map(|run| run.p99_ms).collect::<Vec<_>>()),
            failed: self.runs.iter().map(|run| run.failed).sum(),
            two_modes: TwoModes::find(&self.tps()),
            waits: self.waits.ranked(),
        })
    }
}

impl Findings {
    pub fn row(&self, clients: u32) -> Option<&Row> {
        self.rows.iter().find(|row| row.clients == clients)
    }

    /// The last row, if its median has collapsed but its runs overlap the peak's.
    pub fn doubtful_collapse(&self) -> Option<&Row> {
        let has_fallen = |row: &&Row| row.tps.median < COLLAPSE_SHARE * self.curve.peak_tps;
        self.rows.last().filter(has_fallen).filter(|_| self.curve.collapse.is_none())
    }
}

impl Environment {
    pub fn set_topology(&mut self, topology: &Topology) {
        self.cores = Some(topology.nodes.iter().map(|node| node.cores.len() as u32).sum());
        for node in &topology.nodes {
            // Rounded, since each kernel keeps a slightly different amount for itself.
            let gib = (node.memory_bytes.0 as f64 / f64::from(1 << 30)).round();
            let shape = format!("{} cores, CPUs {}, {gib} GB", node.cores.len(), node.cpus);
            self.topology.insert(format!("node{}", node.id), shape);
        }
    }

    /// Every fact, under a key that starts with its section.
    pub fn facts(&self) -> BTreeMap<String, String> {
        let Self { host, topology, policy, server, cores: _ } = self;
        [("host", host), ("topology", topology), ("policy", policy), ("server", server)]
            .into_iter()
            .flat_map(|(section, facts)| {
                facts.iter().map(move |(key, value)| (format!("{section}.{key}"), value.clone()))
            })
            .collect()
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::Pooled => "pooled",
        })
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, protocol, scale, run_seconds, script: _ } = self;
        write!(f, "{name}, {protocol} protocol, scale {scale}, runs of {run_seconds} s")
    }
}
