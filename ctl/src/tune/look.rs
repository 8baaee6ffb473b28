//! Watching the host and its servers, for the ranked list. It changes nothing.

use anyhow::Result;
use numasteer_controllers::host::Tuner;
use numasteer_linux::steering::container::is_same_file;
use numasteer_linux::tuning::{Root, facts};
use numasteer_model::ClusterName;
use numasteer_model::doctor::Unavailable;
use numasteer_model::forecast::Verdict;
use numasteer_model::policy::{Draft, Policy};
use numasteer_model::status::{EngineNeeds, Status};
use numasteer_model::tune::{Action, HOST_SETTINGS, Offer, Server, Situation};
use numasteer_postgres::discover::Postmaster;
use numasteer_postgres::lineup::Known;
use serde::Serialize;

use super::args::Args;
use super::layers::Layers;
use crate::recording::forecast::{Watched, watch_clusters};
use crate::{CommonOptions, review};

#[derive(Serialize)]
pub struct List {
    /// The best first.
    pub actions: Vec<Action>,
    /// What could not be judged.
    pub unavailable: Vec<Unavailable>,
}

pub fn look(
    args: &Args,
    options: &CommonOptions,
    layers: &Layers,
    only: Option<&Postmaster>,
    daemon: Option<&Status>,
) -> Result<List> {
    let root = Root::live();
    let has_servers =
        only.is_some() || !numasteer_postgres::discover::running_clusters().is_empty();
    let unwatched = only.filter(|server| name_in(daemon, server).is_none());
    let watched = has_servers
        .then(|| watch_clusters(options, args.duration, unwatched.map(|it| &*it.data_dir), None));
    let examined = review::examine(options, &root, only.map(|it| &*it.data_dir))?;
    let mut unavailable = examined.review.unavailable.clone();
    let mut servers = Vec::new();
    for (server, evidence) in examined.servers {
        let forecast = match &watched {
            Some(Ok(Watched { forecasts, status, .. })) => name_in(Some(status), &server)
                .and_then(|name| forecasts.iter().find(|it| it.name == name).cloned())
                .ok_or_else(|| "the daemon does not watch it; name it with --data-dir".into()),
            Some(Err(why)) => Err(format!("{why:#}")),
            None => Err("it has only just started".into()),
        };
        let unknown = match &forecast {
            Ok(forecast) => (forecast.verdict == Verdict::Unknown).then_some(&forecast.reason),
            Err(why) => Some(why),
        };
        unavailable.extend(unknown.map(|reason| Unavailable {
            check: "placement",
            subject: evidence.name.clone(),
            reason: reason.clone(),
        }));
        let name = || name_in(daemon, &server).or_else(|| name_of(&server, &layers.start, options));
        let cluster = layers.start.has_clusters.then(name).flatten();
        servers.push(Server { evidence, forecast: forecast.ok(), cluster });
    }
    let situation = Situation {
        review: &examined.review,
        servers: &servers,
        offers: &offers(&root, options)?,
        operators: &layers.operators,
        start: &layers.start,
    };
    Ok(List { actions: situation.actions(), unavailable })
}

/// What that daemon calls the server, if it has it.
pub fn name_in(daemon: Option<&Status>, server: &Postmaster) -> Option<ClusterName> {
    let cluster = daemon?.clusters.iter().find(|it| it.engine.pid == Some(server.pid))?;
    Some(cluster.name.clone())
}

/// What a daemon with this policy would call it.
fn name_of(server: &Postmaster, policy: &Policy, options: &CommonOptions) -> Option<ClusterName> {
    let is_its =
        |dir: Option<&std::path::Path>| dir.is_some_and(|it| is_same_file(it, &server.data_dir));
    let named = policy.named.iter().find(|(_, it)| is_its(it.engine.data_dir.as_deref()));
    named.map(|(name, _)| name.clone()).or_else(|| {
        let known = Known::look(&options.state_dir);
        known.listed().find(|name| is_its(known.data_dir_of(name))).cloned()
    })
}

/// The kernel settings that this host has, and that could be changed.
fn offers(root: &Root, options: &CommonOptions) -> Result<Vec<Offer>> {
    let (facts, tuner) = (facts::read(root)?, Tuner::new(root.clone(), &options.state_dir));
    let wake = |state| {
        root.parse::<u64>(&format!("sys/devices/system/cpu/cpu0/cpuidle/state{state}/latency"))
    };
    let slowest_wake_us = (0..).map_while(wake).max();
    let mut offers = Vec::new();
    for setting in HOST_SETTINGS {
        let mut draft = Draft::new(&facts);
        draft.set(&format!("host.{}", setting.key), setting.value)?;
        // A value that this host can never have is no offer.
        let plan = tuner.plan(&draft.finish()?.defaults, &EngineNeeds::default());
        offers.extend(plan.ok().and_then(|plan| setting.offer(&plan, slowest_wake_us)));
    }
    Ok(offers)
}
