//! Reading the stored history, for which no daemon is needed.

pub mod report;
pub mod time;
pub mod why;

use std::collections::BTreeSet;
use std::io::{self, Write};

use anyhow::bail;
use numasteer_history::{Reader, Snapshot};
use numasteer_model::ClusterName;
use numasteer_model::history::{self, Event, Span};
use numasteer_model::status::Status;
use serde::Serialize;

use crate::CommonOptions;
use crate::failure::BadInput;

/// The store, as far as it is about the cluster that `--cluster` names.
pub struct Store<'a> {
    pub reader: Reader,
    cluster: Option<&'a ClusterName>,
}

/// What `status --at --json` prints.
#[derive(Serialize)]
pub struct Recorded {
    /// When the status was taken.
    pub unix_time: u64,
    #[serde(flatten)]
    pub status: Status,
}

impl<'a> Store<'a> {
    pub fn open(options: &'a CommonOptions) -> anyhow::Result<Self> {
        Ok(Self { reader: Reader::open(&options.state_dir)?, cluster: options.cluster.as_ref() })
    }

    /// A gap is an error, which says where it ends.
    pub fn at(&self, time: u64) -> anyhow::Result<Recorded> {
        let Some(Snapshot { span, mut status }) = self.reader.at(time)? else {
            let sides =
                [("before", self.reader.before(time)?), ("after", self.reader.after(time)?)];
            let sides = sides.into_iter().filter_map(|(side, nearest)| {
                Some(format!("; the nearest record {side} is at {}", time::shown(nearest?)))
            });
            bail!("nothing was recorded at {}{}", time::shown(time), sides.collect::<String>());
        };
        if self.cluster.is_some() {
            self.expect_among(status.clusters.iter().map(|it| &it.name))?;
            status.clusters.retain(|it| self.is_about(&it.name));
        }
        Ok(Recorded { unix_time: span.until, status })
    }

    pub fn is_about(&self, name: &ClusterName) -> bool {
        self.cluster.is_none_or(|only| only == name)
    }

    /// Those about the whole host are about each cluster too.
    pub fn events(&self, within: Span) -> anyhow::Result<Vec<Event>> {
        self.about_cluster(self.reader.events(within)?, within)
    }

    pub fn incidents(&self, within: Span) -> anyhow::Result<Vec<Event>> {
        self.about_cluster(self.reader.incidents(within)?, within)
    }

    fn about_cluster(&self, mut events: Vec<Event>, within: Span) -> anyhow::Result<Vec<Event>> {
        if self.cluster.is_some() {
            let last = self.reader.before(within.until + 1)?.map(|time| self.reader.at(time));
            let last = last.and_then(Result::ok).flatten().map(|it| it.status.clusters);
            let named = events.iter().filter_map(|event| event.cluster.as_ref());
            self.expect_among(named.chain(last.iter().flatten().map(|it| &it.name)))?;
        }
        events.retain(|event| event.cluster.as_ref().is_none_or(|name| self.is_about(name)));
        Ok(events)
    }

    pub fn gaps(&self, within: Span) -> anyhow::Result<Vec<Span>> {
        Ok(history::gaps(self.reader.spans(within)?, within))
    }

    pub fn warn_of_damage(&self) {
        if self.reader.damaged() > 0 {
            let _ = writeln!(io::stderr(), "numasteerctl: damaged records were left out");
        }
    }

    fn expect_among<'n>(&self, names: impl Iterator<Item = &'n ClusterName>) -> anyhow::Result<()> {
        let names: BTreeSet<&str> = names.map(ClusterName::as_str).collect();
        let Some(name) = self.cluster.filter(|it| !names.contains(it.as_str())) else {
            return Ok(());
        };
        let known = if names.is_empty() { "none".into() } else { Vec::from_iter(names).join(", ") };
        bail!(BadInput(format!("no cluster was called `{name}` then; the clusters were: {known}")))
    }
}
