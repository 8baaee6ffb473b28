//! Which nodes' memory each database and relation belongs in: that of the pools that use it.
//!
//! A home changes only on evidence against it. A tenant that goes quiet keeps its pages.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::evidence::Evidence;
use super::groups::Group;
use super::pages::{PagePlan, UnownedPages};
use super::plan::Reach;
use super::samples::Subject;
use super::situation::Situation;
use crate::ids::Oid;
use crate::tunables::{TUNABLES, seconds};
use crate::{Bytes, NodeId, NodeSet, PoolSet};

const MOST_SUBJECTS: usize = 8192;

/// Samples by the set of pools that they came from, as a place in [`Usage::pools`].
type Users = Vec<(usize, f64)>;

/// Who uses what.
pub struct Usage {
    pools: Vec<Arc<PoolSet>>,
    /// For each of those, the node of each pool.
    nodes: Vec<Vec<NodeId>>,
    subjects: BTreeMap<Subject, Users>,
    sizes: BTreeMap<Subject, Bytes>,
}

#[derive(Clone, Debug, Default)]
pub struct Homes {
    plan: Arc<PagePlan>,
    last_used: BTreeMap<Subject, Duration>,
}

fn credit(users: &mut Users, user: usize, count: f64) {
    match users.iter_mut().find(|(known, _)| *known == user) {
        Some((_, total)) => *total += count,
        None => users.push((user, count)),
    }
}

fn total(users: &Users) -> f64 {
    users.iter().map(|(_, count)| count).sum()
}

impl Usage {
    pub fn of(situation: &Situation, evidence: &Evidence, groups: &[Group]) -> Self {
        let mut pools = vec![Arc::new(situation.setting.all_pools())];
        let mut subjects: HashMap<Subject, Users> = HashMap::new();
        let mut add = |user: usize, entries: &[(Subject, f32)]| {
            for &(subject, count) in entries {
                credit(subjects.entry(subject).or_default(), user, count.into());
            }
        };
        add(0, evidence.transient.entries());
        for group in groups {
            let user = pools.iter().position(|known| *known == group.pools).unwrap_or_else(|| {
                pools.push(group.pools.clone());
                pools.len() - 1
            });
            group.each(evidence).for_each(|member| add(user, member.touched.entries()));
        }
        let nodes_of = |pools: &Arc<PoolSet>| {
            pools.iter().map(|pool| situation.setting.node_of_pool(pool)).collect()
        };
        Self {
            nodes: pools.iter().map(nodes_of).collect(),
            sizes: subjects.keys().map(|&subject| (subject, evidence.size_of(subject))).collect(),
            subjects: subjects.into_iter().collect(),
            pools,
        }
    }

    pub fn reach(&self, plan: &PagePlan) -> Option<Reach> {
        let all: f64 = self.subjects.values().map(total).sum();
        let mut reach = Reach::default();
        for (&subject, users) in &self.subjects {
            let home = plan.home_of(subject);
            let local = |&(user, count): &(usize, f64)| {
                let pools = &self.nodes[user];
                let beside = pools.iter().filter(|&&node| home.contains(node)).count();
                count * beside as f64 / (pools.len() * home.len()).max(1) as f64
            };
            *reach.0.entry(home.clone()).or_default() += users.iter().map(local).sum::<f64>() / all;
        }
        (all >= TUNABLES.homes.samples.1).then_some(reach)
    }

    /// What would be local if pages followed the backends, for when they are not made to.
    pub fn best_reach(&self, situation: &Situation) -> Option<Reach> {
        let spread = situation.setting.layout.memory_nodes.clone();
        self.reach(&Homes::default().follow(situation, self, spread, UnownedPages::Stay))
    }

    fn by_database(&self) -> BTreeMap<Oid, Users> {
        let mut databases: BTreeMap<Oid, Users> = BTreeMap::new();
        for (database, users) in
            self.subjects.iter().filter_map(|(subject, users)| Some((subject.database()?, users)))
        {
            users.iter().for_each(|&(user, count)| {
                credit(databases.entry(database).or_default(), user, count)
            });
        }
        databases
    }
}

impl Homes {
    pub fn plan(&self) -> &PagePlan {
        &self.plan
    }

    /// The plan in which nothing has a home of its own.
    pub fn spread(&mut self, nodes: NodeSet, homeless: UnownedPages) -> Arc<PagePlan> {
        self.last_used.clear();
        self.adopt(PagePlan { homeless, ..PagePlan::spread_over(nodes) })
    }

    pub fn follow(
        &mut self,
        situation: &Situation,
        usage: &Usage,
        spread: NodeSet,
        homeless: UnownedPages,
    ) -> Arc<PagePlan> {
        let mut plan = PagePlan::clone(&self.plan);
        if *plan.spread != spread {
            plan = PagePlan::spread_over(spread);
        }
        plan.homeless = homeless;
        let memory: Vec<Arc<NodeSet>> = usage
            .pools
            .iter()
            .map(|pools| Arc::new(situation.setting.memory_of(pools).intersection(&plan.spread)))
            .collect();
        place_databases(&mut plan, situation, usage, &memory);
        for (&subject, users) in &usage.subjects {
            let enough = if users.len() == 1 {
                TUNABLES.homes.samples.0
            } else {
                TUNABLES.homes.samples.1 * users.len() as f64
            };
            let heaviest = users.iter().map(|(_, count)| *count).fold(0.0, f64::max);
            // A few strays must not make a tenant's table wait for the evidence of a shared one.
            let one_user = heaviest >= TUNABLES.homes.samples.1
                && heaviest >= TUNABLES.homes.whole_database.0 * total(users);
            if one_user || total(users) >= enough {
                let home = nodes_using(users, &memory, plan.home_of(subject));
                plan.set_home(subject, home);
            }
        }
        let samples = usage.subjects.iter().map(|(&it, users)| (it, total(users))).collect();
        plan.worth.note(&samples);
        if !plan.has_outline_of(&self.plan) {
            plan.worth.rank(&samples, |subject| usage.sizes[&subject]);
        }
        let used = samples.into_keys().filter(|subject| is_listed(&plan, subject));
        self.last_used.extend(used.map(|subject| (subject, situation.now)));
        self.forget(&mut plan, situation.now);
        self.adopt(plan)
    }

    fn forget(&mut self, plan: &mut PagePlan, now: Duration) {
        let crowded = self.last_used.len() > MOST_SUBJECTS;
        let kept_for = if crowded { seconds(60) } else { TUNABLES.homes.forget_after };
        self.last_used.retain(|subject, used| now - *used < kept_for && is_listed(plan, subject));
        plan.subjects.retain(|subject, _| self.last_used.contains_key(subject));
        plan.worth.read.retain(|subject| self.last_used.contains_key(subject));
    }

    /// An unchanged plan stays the same allocation, which makes comparing plans free.
    fn adopt(&mut self, plan: PagePlan) -> Arc<PagePlan> {
        if *self.plan != plan {
            self.plan = Arc::new(plan);
        }
        self.plan.clone()
    }
}

fn is_listed(plan: &PagePlan, subject: &Subject) -> bool {
    plan.subjects.contains_key(subject) || plan.worth.read.contains(subject)
}

/// A database's home serves the relations that too few samples have hit to give them their own.
fn place_databases(
    plan: &mut PagePlan,
    situation: &Situation,
    usage: &Usage,
    memory: &[Arc<NodeSet>],
) {
    let mut homes = plan.databases.clone();
    for (database, users) in usage
        .by_database()
        .into_iter()
        .filter(|(_, users)| total(users) >= TUNABLES.homes.samples.1)
    {
        let share = |home: &NodeSet| {
            users
                .iter()
                .filter(|(user, _)| *memory[*user] == *home)
                .map(|(_, count)| count)
                .sum::<f64>()
                / total(&users)
        };
        let mut candidates = users.iter().map(|(user, _)| &memory[*user]);
        match candidates.find(|home| share(home) >= TUNABLES.homes.whole_database.0) {
            Some(home) => drop(homes.insert(database, home.clone())),
            None if homes
                .get(&database)
                .is_some_and(|home| share(home) >= TUNABLES.homes.whole_database.1) => {}
            None => drop(homes.remove(&database)),
        }
    }
    let known = &situation.cluster.databases;
    let ruled: BTreeMap<Oid, _> = (known.iter())
        .filter_map(|(&database, name)| Some((database, ruled_home(situation, name)?)))
        .collect();
    homes.extend(ruled.clone());
    homes.retain(|database, home| {
        let exists = known.is_empty() || known.contains_key(database);
        exists && !home.is_empty() && *home != plan.spread
    });
    let moved = |database: Oid| {
        homes.contains_key(&database) && homes.get(&database) != plan.databases.get(&database)
    };
    plan.subjects.retain(|subject, _| !subject.database().is_some_and(moved));
    let is_sifted = |database: &Oid| {
        (moved(*database) || plan.worth.sifted.contains(database)) && !ruled.contains_key(database)
    };
    plan.worth.sifted = homes.keys().copied().filter(is_sifted).collect();
    plan.databases = homes;
}

/// Where a rule sends all of a database's backends, its buffers go even while it is idle.
fn ruled_home(situation: &Situation, name: &str) -> Option<Arc<NodeSet>> {
    let pools = &situation.setting.pool_policy;
    let rule = pools
        .rules
        .iter()
        .find(|rule| rule.database.as_deref().is_none_or(|named| named == name))?;
    let whole = rule.role.is_none() && rule.application.is_none() && pools.pooler.is_none();
    situation
        .setting
        .pools_on(rule.node)
        .next()
        .filter(|_| whole)
        .map(|pool| Arc::new(NodeSet::single(pool.memory_node)))
}

fn nodes_using(users: &Users, memory: &[Arc<NodeSet>], present: &Arc<NodeSet>) -> Arc<NodeSet> {
    if let [(user, _)] = users[..] {
        return if memory[user].is_empty() { present } else { &memory[user] }.clone();
    }
    let mut use_by_node: BTreeMap<NodeId, f64> = BTreeMap::new();
    for &(user, count) in users {
        for node in memory[user].iter() {
            *use_by_node.entry(node).or_default() += count / memory[user].len() as f64;
        }
    }
    let busiest = use_by_node.values().copied().fold(0.0, f64::max);
    let earns = |&(node, count): &(NodeId, f64)| {
        count
            >= busiest
                * if present.contains(node) { TUNABLES.homes.stay } else { TUNABLES.homes.join }
    };
    let nodes: NodeSet = use_by_node.into_iter().filter(earns).map(|(node, _)| node).collect();
    if nodes.is_empty() { present.clone() } else { Arc::new(nodes) }
}
