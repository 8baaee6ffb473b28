//! Putting the groups and their places into words and lists.

use std::collections::BTreeMap;

use super::evidence::Evidence;
use super::groups::{Group, Kind};
use super::parallel;
use super::plan::{Event, Tenant};
use super::world::{Setting, World, name_nodes};
use crate::policy::Rule;
use crate::protocol::Backends;
use crate::{NodeId, NodeSet, Pid};

const MOST_TENANTS: usize = 32;
const MOST_NAMED: usize = 8;

/// Each backend's pool.
pub fn pools(world: &World, evidence: &Evidence) -> BTreeMap<Pid, NodeId> {
    let members = evidence.members.iter().filter_map(|member| Some((member.pid, member.pool?)));
    let mut pools = members.collect();
    let workers = parallel::workers(world.setting, world.snapshot, &pools);
    pools.extend(workers);
    pools
}

pub fn busiest(setting: &Setting, evidence: &Evidence, groups: &[Group]) -> Vec<Tenant> {
    let shown = &groups[..groups.len().min(MOST_TENANTS)];
    let names: Vec<String> = shown.iter().map(|group| group.name(setting, evidence)).collect();
    let tenant = |(group, name): (&Group, &String)| {
        let ambiguous = matches!(group.kind, Kind::Cluster(_))
            && names.iter().filter(|other| *other == name).count() > 1;
        let favourite = || group.subjects(evidence).into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
        let everywhere = group.nodes.len() == setting.layout.pools.len() && group.nodes.len() > 1;
        Tenant {
            name: name.clone(),
            told_apart_by: ambiguous.then(favourite).flatten().map(|(subject, _)| subject),
            nodes: if everywhere { NodeSet::new() } else { NodeSet::clone(&group.nodes) },
            backends: group.members.len(),
            running: group.each(evidence).map(|member| member.load.running).sum(),
        }
    };
    shown.iter().zip(&names).map(tenant).collect()
}

/// "shop to node 0, billing to node 1".
pub fn listed(
    setting: &Setting,
    evidence: &Evidence,
    groups: &[Group],
    chosen: &[usize],
) -> String {
    let one = |&at: &usize| {
        format!("{} to {}", groups[at].name(setting, evidence), name_nodes(&groups[at].nodes))
    };
    let mut parts: Vec<String> = chosen.iter().take(MOST_NAMED).map(one).collect();
    if chosen.len() > MOST_NAMED {
        parts.push(format!("and {} more", chosen.len() - MOST_NAMED));
    }
    parts.join(", ")
}

pub fn placed(
    setting: &Setting,
    evidence: &Evidence,
    groups: &[Group],
    newcomers: &[usize],
) -> Option<Event> {
    (!newcomers.is_empty() && setting.layout.pools.len() > 1).then(|| {
        let action = format!("assign {}", listed(setting, evidence, groups, newcomers));
        Event::firm(action, "that evens out the CPU load, nearest to the pages in use".into())
    })
}

pub fn new_rules(earlier: Option<&Setting>, setting: &Setting) -> Vec<Event> {
    let is_new = |rule: &&_| earlier.is_none_or(|earlier| !earlier.pools.rules.contains(rule));
    let event = |rule: &Rule| {
        Event::firm(
            format!("assign {} to node {}", Backends::from(rule), rule.node),
            "a rule says so".into(),
        )
    };
    setting.pools.rules.iter().filter(is_new).map(event).collect()
}
