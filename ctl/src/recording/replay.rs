//! `replay`

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, bail};
use numasteer_model::placement::decide::{Decider, DesiredCluster};
use numasteer_model::recording::{Decided, Frame, policy_for};
use numasteer_model::status::Shape;
use numasteer_model::text::printable;
use numasteer_model::{ClusterName, NodeSet};
use serde::Serialize;

use super::file::{self, Recording};
use crate::CommonOptions;
use crate::live::wording::labelled;
use crate::output::{self, Table};

const MOST_DECISIONS: usize = 100_000;

#[derive(clap::Args)]
pub struct Args {
    /// A file from `numasteerctl record`
    file: PathBuf,
    /// A policy file, or the name of a shipped policy [default: the one that was in force]
    policy: Option<String>,
}

#[derive(Default, Serialize)]
struct Replayed {
    observations: u64,
    seconds: f64,
    decisions: Vec<Timed>,
    /// What the daemon decided at the time; none in a recording without names.
    recorded_decisions: Option<Vec<Timed>>,
    /// As of the last observation of each.
    clusters: Vec<Outcome>,
}

#[derive(PartialEq, Serialize)]
struct Timed {
    unix_time: u64,
    #[serde(flatten)]
    decided: Decided,
}

#[derive(Serialize)]
struct Outcome {
    name: ClusterName,
    shape: Shape,
    nodes: NodeSet,
    pinned_backends: usize,
    reason: String,
    limitations: Vec<String>,
}

pub fn run(args: &Args, options: &CommonOptions) -> Result<()> {
    let mut replayed = replay(&args.file, args.policy.as_deref())?;
    file::keep_named(&mut replayed.clusters, options.cluster.as_ref(), |it| &it.name)?;
    if let Some(only) = &options.cluster {
        for decisions in replayed.recorded_decisions.iter_mut().chain([&mut replayed.decisions]) {
            decisions.retain(|it| it.decided.cluster == *only);
        }
    }
    Ok(output::show(options, &replayed, text)?)
}

fn replay(path: &Path, policy: Option<&str>) -> Result<Replayed> {
    let mut recording = Recording::open(path)?;
    let given_policy = file::load_policy(policy, &recording.header().facts)?;

    let (mut decider, mut outcomes, mut began) = (Decider::default(), BTreeMap::new(), None);
    let mut replayed = Replayed {
        recorded_decisions: recording.header().has_names.then(Vec::new),
        ..Replayed::default()
    };
    while let Some((Frame { observation, policy, decisions }, _)) = recording.next_frame()? {
        file::check_fit(given_policy.as_ref().filter(|_| began.is_none()), &observation)?;
        let given = given_policy.as_ref().map(|policy| policy_for(policy, &observation));
        let desired = decider.decide(&given.unwrap_or(policy), &observation);
        let timed = |decided| Timed { unix_time: observation.unix_time, decided };
        replayed.decisions.extend(Decided::all_in(&desired).into_iter().map(timed));
        replayed
            .recorded_decisions
            .iter_mut()
            .for_each(|all| all.extend(decisions.iter().cloned().map(timed)));
        if replayed
            .recorded_decisions
            .iter()
            .chain([&replayed.decisions])
            .any(|all| all.len() > MOST_DECISIONS)
        {
            bail!(
                recording.refusal(format!("too large: it gives over {MOST_DECISIONS} decisions"))
            );
        }
        outcomes.extend(desired.clusters);
        replayed.observations += 1;
        replayed.seconds = (observation.at - *began.get_or_insert(observation.at)).as_secs_f64();
    }
    replayed.clusters = outcomes
        .into_iter()
        .map(|(name, it)| outcome(name, it.map_err(|why| why.message)))
        .collect();
    Ok(replayed)
}

fn outcome(name: ClusterName, desired: Result<DesiredCluster, String>) -> Outcome {
    match desired {
        Err(reason) => Outcome {
            name,
            shape: Shape::default(),
            nodes: NodeSet::default(),
            pinned_backends: 0,
            reason,
            limitations: Vec::new(),
        },
        Ok(DesiredCluster { plan, pins, limitations, .. }) => Outcome {
            name,
            shape: plan.shape,
            nodes: plan.pages.map(|pages| NodeSet::clone(&pages.spread)).unwrap_or_default(),
            pinned_backends: pins.members.len(),
            reason: plan.reason,
            limitations: limitations.iter().map(ToString::to_string).collect(),
        },
    }
}

fn text(
    Replayed { observations, seconds, decisions, recorded_decisions, clusters }: &Replayed,
) -> String {
    let mut text = String::new();
    for Timed { unix_time, decided: Decided { cluster, action, reason } } in decisions {
        let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(*unix_time));
        text += &format!(
            "{time}  {}\n{}\n",
            printable(&format!("{cluster}: {action}")),
            labelled("  because", reason)
        );
    }
    let mut table = Table::new(["CLUSTER", "IN THE END", "NODES", ">PINNED", "BECAUSE"]);
    for Outcome { name, shape, nodes, pinned_backends, reason, .. } in clusters {
        let shape = format!("{shape:?}").to_lowercase();
        table.row([
            name.to_string(),
            shape,
            nodes.to_string(),
            pinned_backends.to_string(),
            reason.clone(),
        ]);
    }
    let limits = clusters
        .iter()
        .flat_map(|it| it.limitations.iter().map(|why| format!("{}: {why}", it.name)));
    let limits: String = limits.map(|line| labelled("Limits", &line)).collect();
    let live = match recorded_decisions {
        Some(recorded) if recorded == decisions => " The daemon made the same.".into(),
        Some(recorded) => format!(" The daemon made {} that differ from these.", recorded.len()),
        None => String::new(),
    };
    let count = decisions.len();
    format!(
        "{text}{table}{limits}\n{count} decisions over {observations} observations in {seconds:.0} s.{live}"
    )
}
