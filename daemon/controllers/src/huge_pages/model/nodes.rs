//! On several nodes: whether a chunk is better huge or small, and on which node.
//!
//! A huge page moves whole and cannot be split again, so a chunk is collapsed only where all of it
//! will go on belonging together.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Hold;
use crate::NodeId;
use crate::placement::{Buffer, PagePlan, Subject};

/// The share of a chunk that must be alike. The rest may end up remote.
const ALIKE: f64 = 0.95;

/// What placement wants for the cluster.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// `None` while it moves no page.
    pub plan: Option<Arc<PagePlan>>,
    /// Whether its strategy may give tenants nodes of their own.
    pub may_partition: bool,
    pub is_settled: bool,
    /// Whether it has watched the load for long enough to have decided.
    pub is_steady: bool,
    /// Whether buffers are being evicted for others.
    pub evicts: bool,
}

/// `pages` has the node of each small page, and `buffers` is `None` outside the buffers.
pub fn node_for(
    chunk: u64,
    pages: &[NodeId],
    buffers: Option<&[Buffer]>,
    placement: &Placement,
) -> Result<NodeId, Hold> {
    if !placement.is_settled {
        return Err(Hold::AwaitsPlacement);
    } else if placement.may_partition {
        stays_together(buffers, placement)?;
    }
    let lies_on = nearly_all(pages.iter().copied());
    let Some(plan) = &placement.plan else { return lies_on.ok_or(Hold::SpreadOverNodes) };
    let home = match buffers.filter(|buffers| !buffers.is_empty()) {
        Some(buffers) => {
            let homes = buffers.iter().map(|it| plan.home_of(Subject::Relation(it.relation)));
            nearly_all(homes).ok_or(Hold::SharedByTenants)?
        }
        None => &plan.spread,
    };
    // Whether a whole chunk is worth moving home is placement's to say. The others take turns, as
    // their small pages did.
    let turn = || home.iter().nth(chunk as usize % home.len().max(1));
    lies_on.or_else(turn).ok_or(Hold::SpreadOverNodes)
}

/// Whether a later plan is unlikely to want parts of it on different nodes.
fn stays_together(buffers: Option<&[Buffer]>, placement: &Placement) -> Result<(), Hold> {
    let has_tenants = placement.plan.as_ref().is_some_and(|plan| plan.has_homes());
    let once_decided = if placement.is_steady { Ok(()) } else { Err(Hold::AwaitsPlacement) };
    let Some(buffers) = buffers else {
        return if has_tenants { Err(Hold::SharedByTenants) } else { once_decided };
    };
    let relations = || buffers.iter().map(|buffer| buffer.relation);
    if has_tenants && placement.evicts {
        Err(Hold::ChangesHands)
    } else if nearly_all(relations()).is_some() {
        Ok(())
    } else if buffers.is_empty() || nearly_all(relations().map(|it| it.database)).is_some() {
        once_decided
    } else {
        Err(Hold::SharedByTenants)
    }
}

fn nearly_all<T: Ord>(items: impl Iterator<Item = T>) -> Option<T> {
    let mut counts = BTreeMap::<T, usize>::new();
    items.for_each(|item| *counts.entry(item).or_default() += 1);
    let least = ALIKE * counts.values().sum::<usize>() as f64;
    counts.into_iter().find(|(_, count)| *count as f64 >= least).map(|(item, _)| item)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::Oid;
    use crate::placement::Relation;

    /// For each run of buffers: its database, its file and its length.
    fn buffers(runs: &[(u32, u32, usize)]) -> Vec<Buffer> {
        let run = |&(database, file, length)| {
            let relation = Relation { database: Oid(database), file: Oid(file) };
            vec![Buffer { relation, in_use: true }; length]
        };
        runs.iter().flat_map(run).collect()
    }

    fn on(nodes: &[u32]) -> Vec<NodeId> {
        nodes.iter().cycle().take(512).map(|node| NodeId(*node)).collect()
    }

    /// Each file of database 1 in `homes` has that node.
    fn adaptive(homes: &[(u32, &str)]) -> Placement {
        let mut plan = PagePlan::spread_over("0-1".parse().unwrap());
        for (file, node) in homes {
            let relation = Relation { database: Oid(1), file: Oid(*file) };
            plan.set_home(Subject::Relation(relation), Arc::new(node.parse().unwrap()));
        }
        Placement {
            plan: Some(Arc::new(plan)),
            may_partition: true,
            is_settled: true,
            is_steady: true,
            evicts: false,
        }
    }

    #[test]
    fn one_tenants_chunk_is_collapsed_on_its_node_and_a_shared_one_stays_small() {
        let placement = adaptive(&[(7, "0"), (8, "1")]);
        let (own, shared) =
            (buffers(&[(1, 8, 250), (2, 1, 6)]), buffers(&[(1, 7, 200), (1, 8, 56)]));
        assert_eq!(node_for(0, &on(&[1]), Some(&own), &placement), Ok(NodeId(1)));
        assert_eq!(node_for(0, &on(&[0, 1]), Some(&own), &placement), Ok(NodeId(1)));
        let moving = Placement { is_settled: false, ..placement.clone() };
        assert_eq!(node_for(0, &on(&[1]), Some(&own), &moving), Err(Hold::AwaitsPlacement));
        assert_eq!(node_for(0, &on(&[0]), Some(&shared), &placement), Err(Hold::SharedByTenants));
        assert_eq!(node_for(0, &on(&[0, 1]), None, &placement), Err(Hold::SharedByTenants));
        let evicting = Placement { evicts: true, ..placement };
        assert_eq!(node_for(0, &on(&[1]), Some(&own), &evicting), Err(Hold::ChangesHands));
    }

    #[test]
    fn nothing_is_joined_that_placement_may_yet_want_apart() {
        let (steady, pages) = (adaptive(&[]), on(&[0, 1]));
        let early = Placement { is_steady: false, ..steady.clone() };
        let (tables, databases) =
            (buffers(&[(1, 7, 128), (1, 8, 128)]), buffers(&[(1, 7, 128), (2, 7, 128)]));
        assert_eq!(node_for(0, &pages, Some(&tables), &early), Err(Hold::AwaitsPlacement));
        assert_eq!(node_for(0, &pages, Some(&tables), &steady), Ok(NodeId(0)));
        assert_eq!(node_for(0, &pages, Some(&databases), &steady), Err(Hold::SharedByTenants));
        let interleaving = Placement { may_partition: false, ..early };
        let turns = [4, 5].map(|chunk| node_for(chunk, &pages, Some(&databases), &interleaving));
        assert_eq!(turns, [Ok(NodeId(0)), Ok(NodeId(1))]);
    }

    #[test]
    fn without_placement_no_page_changes_its_node() {
        let off = Placement { is_settled: true, ..Placement::default() };
        assert_eq!(node_for(0, &on(&[1]), None, &off), Ok(NodeId(1)));
        assert_eq!(node_for(0, &on(&[0, 1]), None, &off), Err(Hold::SpreadOverNodes));
    }
}
