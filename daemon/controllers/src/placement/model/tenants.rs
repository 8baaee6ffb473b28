//! Putting the groups and their places into lists.

use std::collections::BTreeMap;

use super::change::{Action, Change, Reason};
use super::evidence::Evidence;
use super::groups::{Group, Kind};
use super::parallel;
use super::plan::Tenant;
use super::setting::Setting;
use super::situation::Situation;
use crate::policy::Rule;
use crate::{Pid, PoolId, PoolSet};

const MOST_TENANTS: usize = 32;

/// Each backend's pool.
pub fn pools(situation: &Situation, evidence: &Evidence) -> BTreeMap<Pid, PoolId> {
    let members = evidence.members.iter().filter_map(|member| Some((member.pid, member.pool?)));
    let mut pools = members.collect();
    let workers = parallel::workers(situation.setting, &situation.cluster.backends, &pools);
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
        let everywhere = group.pools.len() == setting.pools.len() && group.pools.len() > 1;
        Tenant {
            name: name.clone(),
            told_apart_by: ambiguous.then(favourite).flatten().map(|(subject, _)| subject),
            pools: if everywhere { PoolSet::new() } else { PoolSet::clone(&group.pools) },
            backends: group.members.len(),
            running: group.each(evidence).map(|member| member.load.running).sum(),
        }
    };
    shown.iter().zip(&names).map(tenant).collect()
}

/// The chosen groups by name, each with its pools.
pub fn homes(
    setting: &Setting,
    evidence: &Evidence,
    groups: &[Group],
    chosen: &[usize],
) -> Vec<(String, PoolSet)> {
    let home =
        |&at: &usize| (groups[at].name(setting, evidence), PoolSet::clone(&groups[at].pools));
    chosen.iter().map(home).collect()
}

pub fn new_rules(earlier: Option<&Setting>, setting: &Setting) -> Vec<Change> {
    let is_new =
        |rule: &&_| earlier.is_none_or(|earlier| !earlier.pool_policy.rules.contains(rule));
    let change = |rule: &Rule| Change::firm(Action::by_rule(rule.into(), rule.node), Reason::Rule);
    setting.pool_policy.rules.iter().filter(is_new).map(change).collect()
}
