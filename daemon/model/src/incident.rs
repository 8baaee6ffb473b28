//! What `why` lists. Any controller declares one with [`Fact::of_incident`](crate::facts::Fact).

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Pid;

/// A stretch of time in which clients were held up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Incident {
    /// Unix seconds.
    pub start: u64,
    pub end: u64,
    /// What clients felt.
    pub felt: String,
    #[serde(flatten)]
    pub finding: Finding,
    /// Further causes in the same time, the weightiest first.
    pub also: Vec<Finding>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Finding {
    pub cause: Cause,
    /// The cause in one line.
    pub summary: String,
    pub culprit: Culprit,
    pub evidence: Vec<String>,
    pub remedy: Remedy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Lock,
    Lwlock,
    OwnLoad,
    OtherProcess,
    Throttled,
    Steal,
    Memory,
    Disk,
    Checkpoint,
    Connections,
    Crash,
    /// Also what a later release adds.
    #[default]
    #[serde(other)]
    Unknown,
}

/// Only what applies is set.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Culprit {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<Pid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub database: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub application: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub query_id: Option<i64>,
    /// A process's name, without its arguments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Remedy {
    pub text: String,
    /// What would prevent it: YAML values by dotted key, as `numasteerctl set` takes them.
    pub policy: BTreeMap<String, String>,
}

impl Incident {
    /// Whether this is one step of a longer incident, as when the memory guard acts on the query
    /// that already holds the others up.
    pub fn is_part_of(&self, whole: &Self) -> bool {
        let (ours, its) = (&self.finding, &whole.finding);
        let is_within = whole.start <= self.start && self.end <= whole.end;
        is_within
            && (self.start, self.end) != (whole.start, whole.end)
            && ours.cause == its.cause
            && ours.culprit.pid.is_some_and(|pid| its.culprit.pid == Some(pid))
    }
}

impl Remedy {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), policy: BTreeMap::new() }
    }

    pub fn with(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.policy.insert(key.into(), value.into());
        self
    }
}

impl Cause {
    pub const ALL: [Self; 12] = [
        Self::Lock,
        Self::Lwlock,
        Self::OwnLoad,
        Self::OtherProcess,
        Self::Throttled,
        Self::Steal,
        Self::Memory,
        Self::Disk,
        Self::Checkpoint,
        Self::Connections,
        Self::Crash,
        Self::Unknown,
    ];

    /// As in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Lock => "lock",
            Self::Lwlock => "lwlock",
            Self::OwnLoad => "own_load",
            Self::OtherProcess => "other_process",
            Self::Throttled => "throttled",
            Self::Steal => "steal",
            Self::Memory => "memory",
            Self::Disk => "disk",
            Self::Checkpoint => "checkpoint",
            Self::Connections => "connections",
            Self::Crash => "crash",
            Self::Unknown => "unknown",
        }
    }
}

/// Empty if nothing is known. The names are not escaped.
impl fmt::Display for Culprit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pid, database, role, application, query_id, command, unit } = self;
        let parts = [
            ("", command.clone()),
            ("pid ", pid.map(|pid| pid.to_string())),
            ("unit ", unit.clone()),
            ("database ", database.clone()),
            ("role ", role.clone()),
            ("application ", application.clone()),
            ("query id ", query_id.map(|id| id.to_string())),
        ];
        let known = parts.into_iter().filter_map(|(lead, text)| Some(format!("{lead}{}", text?)));
        f.write_str(&Vec::from_iter(known).join(", "))
    }
}
