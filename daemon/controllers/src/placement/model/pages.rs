//! From a plan to page moves, one slice of the segment at a time. Nothing is kept for each page.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::benefit::ExpectedGain;
use super::samples::{Buffer, Relation, Subject};
use crate::ids::Oid;
use crate::{Bytes, NodeId, NodeSet};

/// Where shared memory belongs. Pages with several nodes are spread evenly over them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PagePlan {
    /// For everything that has no home of its own.
    pub spread: Arc<NodeSet>,
    /// For the WAL buffers, where the writers are on one node.
    pub wal: Option<Arc<NodeSet>>,
    pub(super) databases: BTreeMap<Oid, Arc<NodeSet>>,
    pub(super) subjects: BTreeMap<Subject, Arc<NodeSet>>,
    pub(super) homeless: UnownedPages,
    pub(super) worth: ExpectedGain,
    /// Whether this is only the part of a plan that goes first.
    pub(super) is_first_part: bool,
}

/// What becomes of pages that are in memory already and have no home of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum UnownedPages {
    #[default]
    EvenOut,
    /// Only those move that are on a node which the policy does not name.
    LeaveOtherNodes,
    Stay,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageMove {
    pub page: u64,
    /// `None` for a page that nobody has touched yet.
    pub from: Option<NodeId>,
    pub to: NodeId,
}

/// For each home, the bytes of its buffers that were seen, and those in pages that it won.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mixing(BTreeMap<Arc<NodeSet>, (u64, u64)>);

impl PagePlan {
    pub fn spread_over(nodes: NodeSet) -> Self {
        Self { spread: Arc::new(nodes), ..Self::default() }
    }

    pub fn has_homes(&self) -> bool {
        !self.databases.is_empty() || !self.subjects.is_empty()
    }

    /// The part of it that gains most for each byte, if some part stands out.
    pub fn first_part(&self) -> Option<Self> {
        (self.has_homes() && !self.worth.hottest.is_empty())
            .then(|| Self { is_first_part: true, ..self.clone() })
    }

    pub fn is_worth_moving(&self, subject: Subject) -> bool {
        match self.is_first_part {
            true => self.worth.hottest.contains(&subject),
            false => self.worth.holds_for(subject),
        }
    }

    /// The relations that are being read, each with the one node that it belongs on.
    pub fn busy_relations(&self) -> impl Iterator<Item = (Relation, NodeId)> {
        self.worth.read.iter().filter_map(|&subject| {
            let (Subject::Relation(relation), home) = (subject, self.home_of(subject)) else {
                return None;
            };
            Some((relation, home.first().filter(|_| home.len() == 1)?))
        })
    }

    /// Whether the two differ at most in the homes of single relations.
    pub fn has_outline_of(&self, other: &Self) -> bool {
        (&self.spread, &self.databases, self.has_homes(), self.homeless)
            == (&other.spread, &other.databases, other.has_homes(), other.homeless)
    }

    /// Whether a page on `from` may be moved for the sake of `home`. An untouched page is placed
    /// rather than moved, so it always may.
    pub fn lets_move(&self, from: Option<NodeId>, home: &NodeSet) -> bool {
        let Some(from) = from.filter(|_| *home == *self.spread) else { return true };
        match self.homeless {
            UnownedPages::EvenOut => true,
            UnownedPages::LeaveOtherNodes => !home.contains(from),
            UnownedPages::Stay => false,
        }
    }

    /// Whether it only says where new pages go.
    pub fn moves_nothing(&self) -> bool {
        self.homeless == UnownedPages::Stay && !self.has_homes()
    }

    pub fn home_of(&self, subject: Subject) -> &Arc<NodeSet> {
        self.subjects.get(&subject).unwrap_or_else(|| self.inherited_home(subject))
    }

    /// The home of a page that holds these buffers, each with its [`claim`] on the page: that of the
    /// majority. A page whose buffers are all unread, or about to be evicted, is not worth moving.
    /// The first part counts the same majority as the whole plan, or it would take pages that the
    /// rest then moves back.
    pub fn home_of_page(
        &self,
        buffers: impl Iterator<Item = (Option<Buffer>, u64)>,
        mixing: &mut Mixing,
    ) -> Option<&Arc<NodeSet>> {
        let mut claims: Vec<(&Arc<NodeSet>, u64)> = Vec::new();
        let mut holds_data = false;
        let mut due_now: Vec<&Arc<NodeSet>> = Vec::new();
        for (buffer, bytes) in buffers.filter_map(|(buffer, bytes)| Some((buffer?, bytes))) {
            holds_data = true;
            let subject = Subject::Relation(buffer.relation);
            let home = self.home_of(subject);
            if !buffer.in_use || !self.worth.holds_for(subject) {
                continue;
            }
            if self.is_worth_moving(subject) && !due_now.contains(&home) {
                due_now.push(home);
            }
            match claims.iter_mut().find(|(known, _)| *known == home) {
                Some((_, total)) => *total += bytes,
                None => claims.push((home, bytes)),
            }
        }
        let winner = claims.iter().max_by_key(|(_, bytes)| *bytes).map(|(home, _)| *home);
        for (home, bytes) in claims {
            let (seen, won) = mixing.0.entry(home.clone()).or_default();
            *seen += bytes;
            *won += if Some(home) == winner { bytes } else { 0 };
        }
        let winner = winner.filter(|home| due_now.contains(home));
        if holds_data || self.is_first_part { winner } else { Some(&self.spread) }
    }

    pub(crate) fn set_home(&mut self, subject: Subject, home: Arc<NodeSet>) {
        if home == *self.inherited_home(subject) {
            self.subjects.remove(&subject);
        } else {
            self.subjects.insert(subject, home);
        }
    }

    fn inherited_home(&self, subject: Subject) -> &Arc<NodeSet> {
        subject
            .database()
            .and_then(|database| self.databases.get(&database))
            .unwrap_or(&self.spread)
    }
}

impl Mixing {
    pub(super) fn share_at_home(&self, home: &Arc<NodeSet>) -> f64 {
        let counts = self.0.get(home).filter(|(seen, _)| *seen > 0);
        counts.map_or(1.0, |&(seen, won)| won as f64 / seen as f64)
    }
}

/// The bytes of a block that lie in a page, both given by their offsets.
pub fn claim(block: &Range<u64>, page: &Range<u64>) -> u64 {
    block.end.min(page.end).saturating_sub(block.start.max(page.start))
}

/// The address range that an offset is in, and the length of one. There are few enough for each
/// to collect samples, and none is smaller than a page.
pub fn range_of(offset: u64, segment: Bytes, page_size: Bytes) -> (Subject, Bytes) {
    const MOST_RANGES: u64 = 128;
    let length = segment.0.div_ceil(MOST_RANGES).next_multiple_of(page_size.0.max(Bytes::mib(2).0));
    (Subject::Range((offset / length) as u32), Bytes(length))
}

/// The fewest moves that put each page of a slice on one of its nodes, with no node of a home
/// above its even share. Counting, rather than a formula of page numbers, accepts the kernel's own
/// interleaving as it is. A page with no home is left alone.
pub fn moves_in_slice(
    first_page: u64,
    homes: &[Option<&Arc<NodeSet>>],
    nodes: &[Option<NodeId>],
) -> Vec<PageMove> {
    let mut by_home: BTreeMap<&NodeSet, Vec<(u64, Option<NodeId>)>> = BTreeMap::new();
    for (page, (home, node)) in (first_page..).zip(homes.iter().zip(nodes)) {
        if let Some(home) = home.filter(|home| !home.is_empty()) {
            by_home.entry(home).or_default().push((page, *node));
        }
    }
    let mut moves: Vec<PageMove> =
        by_home.into_iter().flat_map(|(home, pages)| even_out(home, &pages)).collect();
    // The kernel migrates consecutive pages with one target together.
    moves.sort_by_key(|one| one.to);
    moves
}

fn even_out(home: &NodeSet, pages: &[(u64, Option<NodeId>)]) -> Vec<PageMove> {
    let nodes: Vec<NodeId> = home.iter().collect();
    let fair = pages.len().div_ceil(nodes.len());
    // Each round starts one node further on. A block has two small pages, so plain turns would give
    // every block's busier half, with its header, to the same nodes.
    let count = nodes.len() as u64;
    let turn = |page: u64| ((page + page / count) % count) as usize;
    let place = |node: Option<NodeId>| nodes.binary_search(&node?).ok();
    // Where a node has too many, it keeps those whose turn it is, which gives the finest spread.
    let mut in_order: Vec<_> = pages.iter().collect();
    in_order.sort_by_key(|(page, node)| place(*node) != Some(turn(*page)));
    let mut held = vec![0; nodes.len()];
    let mut leaving = Vec::new();
    for &(page, node) in in_order {
        match place(node).filter(|&at| held[at] < fair) {
            Some(at) => held[at] += 1,
            None => leaving.push((page, node)),
        }
    }
    let to_emptiest = |(page, from): (u64, Option<NodeId>)| {
        let at = (0..nodes.len()).min_by_key(|&at| (held[at], at != turn(page))).unwrap_or(0);
        held[at] += 1;
        PageMove { page, from, to: nodes[at] }
    };
    leaving.into_iter().map(to_emptiest).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn nodes(list: &str) -> Arc<NodeSet> {
        Arc::new(list.parse().unwrap())
    }

    fn buffer(database: u32, in_use: bool) -> Option<Buffer> {
        Some(Buffer { relation: Relation { database: Oid(database), file: Oid(9) }, in_use })
    }

    #[test]
    fn a_mixed_page_goes_to_its_majority_and_the_loss_is_counted() {
        let mut plan = PagePlan::spread_over("0-1".parse().unwrap());
        plan.databases = BTreeMap::from([(Oid(1), nodes("0")), (Oid(2), nodes("1"))]);
        let mut mixing = Mixing::default();
        let mut home = |buffers: &[(Option<Buffer>, u64)]| {
            plan.home_of_page(buffers.iter().copied(), &mut mixing).cloned()
        };
        assert_eq!(
            home(&[(buffer(1, true), 30), (buffer(2, true), 10), (None, 90)]),
            Some(nodes("0"))
        );
        assert_eq!(home(&[(buffer(2, true), 30), (buffer(1, false), 90)]), Some(nodes("1")));
        assert_eq!(home(&[(buffer(1, false), 90)]), None);
        assert_eq!(home(&[(None, 90)]), Some(nodes("0-1")));
        assert_eq!(
            (mixing.share_at_home(&nodes("0")), mixing.share_at_home(&nodes("1"))),
            (1.0, 0.75)
        );
    }

    #[test]
    fn the_first_part_takes_no_page_that_the_whole_plan_would_move_back() {
        let (hot, other) = (buffer(1, true), buffer(2, true));
        let mut plan = PagePlan::spread_over("0-1".parse().unwrap());
        plan.databases = BTreeMap::from([(Oid(1), nodes("0")), (Oid(2), nodes("1"))]);
        plan.worth.hottest.insert(Subject::Relation(hot.unwrap().relation));
        let first = plan.first_part().unwrap();
        let home = |plan: &PagePlan, claims: [u64; 2]| {
            let buffers = [hot, other].into_iter().zip(claims);
            plan.home_of_page(buffers, &mut Mixing::default()).cloned()
        };
        assert_eq!([home(&first, [10, 90]), home(&plan, [10, 90])], [None, Some(nodes("1"))]);
        assert_eq!(home(&first, [90, 10]), Some(nodes("0")));
    }

    #[test]
    fn where_buffers_alternate_a_page_goes_to_the_one_with_most_of_it_and_the_floor_counts_the_rest()
     {
        let mut plan = PagePlan::spread_over("0-1".parse().unwrap());
        plan.databases = BTreeMap::from([(Oid(1), nodes("0")), (Oid(2), nodes("1"))]);
        let (mut mixing, block) =
            (Mixing::default(), |at: u64| at * 8192 + 3584..at * 8192 + 11_776);
        let mut home = |number: u64| {
            let page = number * 4096..(number + 1) * 4096;
            let claims =
                (0..3).map(|at| (buffer(1 + at as u32 % 2, true), claim(&block(at), &page)));
            plan.home_of_page(claims, &mut mixing).unwrap().to_string()
        };
        assert_eq!([1, 2, 3, 4].map(&mut home), ["0", "0", "1", "1"]);
        assert_eq!(mixing.share_at_home(&nodes("1")), 1.0 - 512.0 / 8192.0);
    }

    #[test]
    fn the_kernels_interleaving_is_accepted_whatever_node_it_starts_on() {
        let home = nodes("0,8,255");
        let placed: Vec<_> = home.iter().cycle().skip(1).take(512).map(Some).collect();
        assert_eq!(moves_in_slice(0, &[Some(&home); 512], &placed), []);
    }

    #[test]
    fn every_node_gets_its_share_of_the_pages_in_which_blocks_begin() {
        for (home, each) in [(nodes("0-1"), 72), (nodes("0-2"), 48), (nodes("0-3"), 36)] {
            let mut placed = [Some(NodeId(0)); 288];
            for one in moves_in_slice(0, &[Some(&home); 288], &placed) {
                placed[one.page as usize] = Some(one.to);
            }
            let held = |node| placed.iter().step_by(2).filter(|on| **on == Some(node)).count();
            assert_eq!(Vec::from_iter(home.iter().map(held)), vec![each; home.len()]);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn one_round_of_moves_evens_a_slice_and_a_second_finds_nothing(
            mut placed in prop::collection::vec(prop::option::of((0..6u32).prop_map(NodeId)), 1..200),
            home in prop::collection::btree_set((0..6u32).prop_map(NodeId), 1..5),
        ) {
            let home = Arc::new(home.into_iter().collect::<NodeSet>());
            let homes = vec![Some(&home); placed.len()];
            for one in moves_in_slice(7, &homes, &placed) {
                prop_assert_ne!(one.from, Some(one.to));
                placed[one.page as usize - 7] = Some(one.to);
            }
            prop_assert!(placed.iter().all(|node| home.contains(node.unwrap())));
            for node in home.iter() {
                prop_assert!(placed.iter().filter(|on| **on == Some(node)).count() <= placed.len().div_ceil(home.len()));
            }
            prop_assert_eq!(moves_in_slice(7, &homes, &placed), []);
        }
    }
}
