//! Where pages end up under a plan, and how many have to move for that.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::seen::Seen;
use crate::observation::Cluster;
use crate::placement::{Buffer, Mixing, PagePlan, Subject, moves_in_slice};
use crate::recording::Page;
use crate::{Bytes, NodeId, NodeSet};

pub(super) struct Landing {
    plan: Arc<PagePlan>,
    pages: Option<Arc<Vec<Vec<Page>>>>,
    /// For each home, its buffers' claims by the node on which their pages end up. A page that
    /// tenants share goes to its majority.
    landed: BTreeMap<Arc<NodeSet>, BTreeMap<NodeId, f64>>,
    pub moving: Bytes,
}

impl Landing {
    pub fn of(plan: &Arc<PagePlan>, cluster: &Cluster, seen: &Seen) -> Self {
        let mut landing = Self {
            plan: plan.clone(),
            pages: seen.pages.clone(),
            landed: BTreeMap::new(),
            moving: Bytes::ZERO,
        };
        let share = match &seen.pages {
            Some(runs) => {
                let moved: usize = runs.iter().map(|run| landing.sweep(run)).sum();
                moved as f64 / runs.iter().map(Vec::len).sum::<usize>().max(1) as f64
            }
            None => unsurveyed_share(plan, cluster, &seen.census),
        };
        Self { moving: Bytes((share * cluster.segment_bytes.0 as f64) as u64), ..landing }
    }

    pub fn holds_for(&self, plan: &Arc<PagePlan>, seen: &Seen) -> bool {
        let surveys = [&self.pages, &seen.pages].map(|it| it.as_ref().map(Arc::as_ptr));
        Arc::ptr_eq(&self.plan, plan) && surveys[0] == surveys[1] && surveys[0].is_some()
    }

    /// The chance that a page of `subject` which is on `was_on` now will be on `node`.
    pub fn chance_on(&self, node: NodeId, subject: Subject, was_on: NodeId) -> f64 {
        let home = self.plan.home_of(subject);
        if !self.plan.is_worth_moving(subject) || !self.plan.lets_move(Some(was_on), home) {
            return f64::from(node == was_on);
        }
        match self.landed.get(home) {
            Some(landed) => landed.get(&node).unwrap_or(&0.0) / landed.values().sum::<f64>(),
            None => f64::from(home.contains(node)) / home.len().max(1) as f64,
        }
    }

    /// The share of some tenant's buffers, at most, that stay away from it in others' pages.
    pub fn stranded(&self) -> f64 {
        let away = |(home, landed): (&Arc<NodeSet>, &BTreeMap<NodeId, f64>)| {
            let away = landed.iter().filter(|(node, _)| !home.contains(**node));
            away.map(|(_, claim)| claim).sum::<f64>() / landed.values().sum::<f64>()
        };
        self.landed.iter().map(away).fold(0.0, f64::max)
    }

    /// Does on paper what the daemon's pass does, and returns how many pages it moves.
    fn sweep(&mut self, run: &[Page]) -> usize {
        let plan = &*self.plan;
        let homes: Vec<_> = run.iter().map(|page| home_of(page, plan)).collect();
        let mut nodes: Vec<_> = run.iter().map(|page| page.node).collect();
        let mut moves = moves_in_slice(0, &homes, &nodes);
        moves.retain(|it| homes[it.page as usize].is_some_and(|to| plan.lets_move(it.from, to)));
        moves.iter().for_each(|it| nodes[it.page as usize] = Some(it.to));
        for (page, node) in run.iter().zip(nodes) {
            for held in page.holds.iter().filter(|held| held.in_use && held.claim > 0) {
                let subject = Subject::Relation(held.relation);
                let home = plan.home_of(subject);
                let has_home = *home != plan.spread && plan.is_worth_moving(subject);
                if let Some(node) = node.filter(|_| has_home) {
                    let landed = self.landed.entry(home.clone()).or_default();
                    *landed.entry(node).or_default() += f64::from(held.claim);
                }
            }
        }
        moves.len()
    }
}

fn home_of<'a>(page: &Page, plan: &'a PagePlan) -> Option<&'a Arc<NodeSet>> {
    page.node?;
    let buffers = page.holds.iter().map(|held| {
        (Some(Buffer { relation: held.relation, in_use: held.in_use }), held.claim.into())
    });
    match plan.has_homes() {
        true => plan.home_of_page(buffers, &mut Mixing::default()),
        false => Some(&plan.spread),
    }
}

/// The share of the segment that moves if every relation lies as the whole does, in pages of its own.
fn unsurveyed_share(plan: &PagePlan, cluster: &Cluster, census: &[Option<Subject>]) -> f64 {
    let placed = cluster.segment_on.values().copied().sum::<Bytes>().0.max(1) as f64;
    let out_of_place = |home: &NodeSet| {
        let movable = cluster.segment_on.iter().filter(|&(&on, _)| plan.lets_move(Some(on), home));
        let fair = |node| f64::from(home.contains(node)) / home.len().max(1) as f64;
        movable.map(|(&on, bytes)| (bytes.0 as f64 / placed - fair(on)).max(0.0)).sum::<f64>()
    };
    if !plan.has_homes() {
        return out_of_place(&plan.spread) * placed / cluster.segment_bytes.0.max(1) as f64;
    }
    let moved = census.iter().flatten().filter(|&&subject| plan.is_worth_moving(subject));
    moved.map(|&it| out_of_place(plan.home_of(it))).sum::<f64>() / census.len().max(1) as f64
}
