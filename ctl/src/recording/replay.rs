//! `replay`

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, bail};
use flate2::read::GzDecoder;
use numasteer_linux::tuning::policy_files;
use numasteer_model::decide::{Decider, DesiredCluster, SteeringPolicy};
use numasteer_model::layout::Layout;
use numasteer_model::observation::Observation;
use numasteer_model::policy::Policies;
use numasteer_model::recording::{Decided, Frame, Reader};
use numasteer_model::status::Shape;
use numasteer_model::text::printable;
use numasteer_model::{Bytes, ClusterName, NodeSet};
use serde::Serialize;

use crate::failure::BadInput;
use crate::live::wording::labelled;
use crate::output::Table;
use crate::{CommonOptions, output};

pub const LARGEST_FILE: Bytes = Bytes(1 << 30);
/// A real recording unpacks to some tens of times its size.
const MOST_UNPACKING: u64 = 400;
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
    if let Some(only) = &options.cluster {
        if replayed.clusters.iter().all(|cluster| cluster.name != *only) {
            let names: Vec<&str> = replayed.clusters.iter().map(|it| it.name.as_str()).collect();
            bail!(BadInput(format!(
                "the recording has no cluster `{only}`; it has {}",
                names.join(", ")
            )));
        }
        replayed.clusters.retain(|cluster| cluster.name == *only);
        for decisions in replayed.recorded_decisions.iter_mut().chain([&mut replayed.decisions]) {
            decisions.retain(|it| it.decided.cluster == *only);
        }
    }
    Ok(output::show(options, &replayed, text)?)
}

fn replay(path: &Path, policy: Option<&str>) -> Result<Replayed> {
    let bad = |why: &dyn std::fmt::Display| BadInput(format!("{}: {why}", path.display()));
    let file = File::open(path).map_err(|why| bad(&why))?;
    let size = file.metadata()?.len();
    if size > LARGEST_FILE.0 {
        bail!(bad(&format!("too large: a recording may be at most {} long", LARGEST_FILE.human())));
    }
    // A pipe has no size.
    let size = if size == 0 { LARGEST_FILE.0 } else { size };
    let mut unpacked =
        GzDecoder::new(file.take(size)).take(Bytes::mib(64).0 + MOST_UNPACKING * size);
    let mut reader = Reader::open(BufReader::new(&mut unpacked)).map_err(|why| bad(&why))?;
    let load = |source| policy_files::load_for(source, &reader.header.facts);
    let policies = policy.map(load).transpose().map_err(|why| BadInput(why.to_string()))?;

    let (mut decider, mut outcomes, mut began) = (Decider::default(), BTreeMap::new(), None);
    let mut replayed = Replayed {
        recorded_decisions: reader.header.has_names.then(Vec::new),
        ..Replayed::default()
    };
    let failure = loop {
        let Frame { observation, policy, decisions } = match reader.next_frame() {
            Ok(Some(frame)) => frame,
            ended => break ended.err(),
        };
        let given =
            policies.as_ref().map(|policies| policy_for(policies, &observation, began.is_none()));
        let desired = decider.decide(&given.transpose()?.unwrap_or(policy), &observation);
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
            bail!(bad(&format!("too large: it gives over {MOST_DECISIONS} decisions")));
        }
        outcomes.extend(desired.clusters);
        replayed.observations += 1;
        replayed.seconds = (observation.at - *began.get_or_insert(observation.at)).as_secs_f64();
    };
    match failure {
        Some(_) if unpacked.limit() == 0 => {
            bail!(bad(&format!("too large: it unpacks to over {MOST_UNPACKING} times its size")))
        }
        Some(why) => bail!(bad(&why)),
        None => {}
    }
    replayed.clusters = outcomes
        .into_iter()
        .map(|(name, it)| outcome(name, it.map_err(|why| why.message)))
        .collect();
    Ok(replayed)
}

/// A policy without `clusters` is for each of them. Whatever its `engine` says, they were running.
fn policy_for(
    policies: &Policies,
    observation: &Observation,
    is_first: bool,
) -> Result<SteeringPolicy> {
    for policy in policies.each().filter(|_| is_first) {
        Layout::resolve(policy, &observation.host.topology)
            .map_err(|why| BadInput(why.to_string()))?;
    }
    let of = |name| {
        Some((name, if policies.has_clusters { policies.of(name)? } else { &policies.defaults }))
    };
    Ok(SteeringPolicy::new(&policies.defaults, observation.clusters.keys().filter_map(of))
        .with_options_of(policies))
}

fn outcome(name: ClusterName, desired: Result<DesiredCluster, String>) -> Outcome {
    let (shape, nodes, pinned_backends, limitations) = Default::default();
    match desired {
        Err(reason) => Outcome { name, shape, nodes, pinned_backends, reason, limitations },
        Ok(DesiredCluster { plan, pins, limitations, .. }) => Outcome {
            name,
            shape: plan.shape,
            nodes: plan.pages.map(|pages| NodeSet::clone(&pages.spread)).unwrap_or(nodes),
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
