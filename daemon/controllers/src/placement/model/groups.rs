//! Dividing the backends into groups that are placed together.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::cluster::distinct_clusters;
use super::evidence::{Evidence, Member};
use super::samples::{Identity, Subject};
use super::setting::Setting;
use crate::policy::{Assign, Rule};
use crate::{NodeId, PoolId, PoolSet};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Held on a node by the rule at this place in the policy.
    Ruled(usize, NodeId),
    Pooled(NodeId),
    /// Keeps to its own data.
    Cluster(usize),
    /// Shares a database, role or application.
    Named(Arc<str>),
    /// Nothing sets these apart.
    Rest,
}

#[derive(Clone, Debug)]
pub struct Group {
    pub kind: Kind,
    /// Places in [`Evidence::members`].
    pub members: Vec<usize>,
    pub demand: f64,
    pub samples: f64,
    /// Empty until it is allocated.
    pub pools: Arc<PoolSet>,
    /// Whether those pools were chosen for it, and so are to be kept.
    pub keeps_home: bool,
    /// The pool to which the operator has pinned most of its load. The rest of it goes there too.
    pub anchor: Option<PoolId>,
}

pub fn form(setting: &Setting, evidence: &Evidence) -> Vec<Group> {
    let members = &evidence.members;
    let mut kinds: Vec<Option<Kind>> =
        members.iter().map(|member| directed(setting, member)).collect();
    fill_by_what_they_touch(&mut kinds, members);
    let mut groups: BTreeMap<Kind, Group> = BTreeMap::new();
    for (at, (kind, member)) in kinds.into_iter().zip(members).enumerate() {
        let group = groups.entry(kind.unwrap_or(Kind::Rest)).or_insert_with_key(|kind| Group {
            kind: kind.clone(),
            members: Vec::new(),
            demand: 0.0,
            samples: 0.0,
            pools: Arc::default(),
            keeps_home: false,
            anchor: None,
        });
        group.members.push(at);
        group.demand += member.demand;
        group.samples += member.touched.total();
    }
    let mut groups: Vec<Group> = groups.into_values().collect();
    for group in &mut groups {
        group.anchor = anchor(setting, evidence, group);
    }
    groups.sort_by(|a, b| b.demand.total_cmp(&a.demand));
    groups
}

fn anchor(setting: &Setting, evidence: &Evidence, group: &Group) -> Option<PoolId> {
    let mut pinned: BTreeMap<PoolId, f64> = BTreeMap::new();
    for member in group.each(evidence) {
        let pools = member.by_hand.as_ref().filter(|pools| pools.len() == 1);
        if let Some(pool) = pools.and_then(PoolSet::first) {
            *pinned.entry(pool).or_default() += member.demand;
        }
    }
    let holds_most = |&(pool, demand): &(PoolId, f64)| {
        demand > group.demand / 2.0 && setting.pool(pool).is_some()
    };
    pinned.into_iter().find(holds_most).map(|(pool, _)| pool)
}

/// The group that the policy puts a backend in. A pooler comes before any rule: its backends
/// serve whichever of its clients is next.
fn directed(setting: &Setting, member: &Member) -> Option<Kind> {
    let usable = |node: NodeId| setting.pools_on(node).next().is_some();
    if let Some(node) = member.pooler.filter(|&node| usable(node)) {
        return Some(Kind::Pooled(node));
    }
    let mut rules = setting.pool_policy.rules.iter().enumerate();
    if let Some((at, rule)) =
        rules.find(|(_, rule)| usable(rule.node) && matches(rule, &member.identity))
    {
        return Some(Kind::Ruled(at, rule.node));
    }
    let name = match setting.pool_policy.assign {
        Assign::Auto => return None,
        Assign::Spread => &None,
        Assign::Database => &member.identity.database,
        Assign::Role => &member.identity.role,
        Assign::Application => &member.identity.application,
    };
    Some(name.clone().map_or(Kind::Rest, Kind::Named))
}

fn matches(rule: &Rule, identity: &Identity) -> bool {
    [
        (&rule.database, &identity.database),
        (&rule.role, &identity.role),
        (&rule.application, &identity.application),
    ]
    .iter()
    .all(|(wanted, actual)| wanted.is_none() || wanted.as_deref() == actual.as_deref())
}

/// A backend with too few samples of its own, such as a new one, goes with those of its identity
/// or else of its database, as long as they agree.
fn fill_by_what_they_touch(kinds: &mut [Option<Kind>], members: &[Member]) {
    let free: Vec<usize> = (0..kinds.len()).filter(|&at| kinds[at].is_none()).collect();
    let profiles: Vec<_> = free.iter().map(|&at| members[at].touched.entries()).collect();
    let clusters = distinct_clusters(&profiles);

    let mut by_identity: BTreeMap<&Identity, Option<usize>> = BTreeMap::new();
    for (&at, cluster) in free.iter().zip(&clusters).filter(|(_, cluster)| cluster.is_some()) {
        agree(by_identity.entry(&members[at].identity).or_insert(*cluster), *cluster);
    }
    let mut by_database: BTreeMap<&Arc<str>, Option<usize>> = BTreeMap::new();
    for (identity, cluster) in &by_identity {
        if let Some(database) = &identity.database {
            agree(by_database.entry(database).or_insert(*cluster), *cluster);
        }
    }
    for (&at, cluster) in free.iter().zip(clusters) {
        let identity = &members[at].identity;
        let like_its_peers = || {
            let database = identity.database.as_ref()?;
            match by_identity.get(identity).or(by_database.get(database)) {
                Some(agreed) => agreed.map(Kind::Cluster),
                // Two databases never share a relation, so that needs no samples.
                None => Some(Kind::Named(database.clone())),
            }
        };
        kinds[at] = cluster.map(Kind::Cluster).or_else(like_its_peers);
    }
}

fn agree(agreed: &mut Option<usize>, next: Option<usize>) {
    if *agreed != next {
        *agreed = None;
    }
}

impl Group {
    pub fn fixed_node(&self) -> Option<NodeId> {
        match self.kind {
            Kind::Ruled(_, node) | Kind::Pooled(node) => Some(node),
            _ => None,
        }
    }

    /// Whether its pools are ours to choose.
    pub fn is_movable(&self) -> bool {
        matches!(self.kind, Kind::Cluster(_) | Kind::Named(_)) && self.anchor.is_none()
    }

    pub fn each<'a>(&'a self, evidence: &'a Evidence) -> impl Iterator<Item = &'a Member> {
        self.members.iter().map(|&at| &evidence.members[at])
    }

    pub fn subjects(&self, evidence: &Evidence) -> BTreeMap<Subject, f32> {
        let mut subjects = BTreeMap::new();
        for &(subject, count) in self.each(evidence).flat_map(|member| member.touched.entries()) {
            *subjects.entry(subject).or_default() += count;
        }
        subjects
    }

    pub fn name(&self, setting: &Setting, evidence: &Evidence) -> String {
        match &self.kind {
            Kind::Ruled(at, _) => {
                let Rule { database, role, application, .. } = &setting.pool_policy.rules[*at];
                [database, role, application]
                    .into_iter()
                    .flatten()
                    .cloned()
                    .collect::<Vec<_>>()
                    .join("/")
            }
            Kind::Pooled(node) => format!("pooler on node {node}"),
            Kind::Named(name) if name.is_empty() => "unnamed".into(),
            Kind::Named(name) => name.to_string(),
            Kind::Cluster(_) => {
                let busiest = self.each(evidence).max_by(|a, b| a.demand.total_cmp(&b.demand));
                busiest
                    .and_then(|member| member.identity.database.as_deref())
                    .unwrap_or("backends")
                    .into()
            }
            Kind::Rest => "others".into(),
        }
    }
}
