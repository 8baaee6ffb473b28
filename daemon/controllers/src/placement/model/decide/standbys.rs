//! Which node each standby gets, and what that leaves to its primary.

use crate::{NodeId, NodeSet};

/// A node that the primary may not use, or else its last, as long as it keeps one.
/// `taken` has the nodes of its other standbys.
pub(super) fn node_for(usable: &NodeSet, primary: &NodeSet, taken: &NodeSet) -> Option<NodeId> {
    let primary = primary.difference(taken);
    let spare = usable.difference(taken).difference(&primary).last();
    spare.or(primary.intersection(usable).last().filter(|_| primary.len() > 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_standby_never_takes_the_primarys_last_node() {
        let nodes = |list: &str| list.parse().unwrap_or_default();
        let chosen = |usable, primary, taken| {
            node_for(&nodes(usable), &nodes(primary), &nodes(taken)).map(|node| node.0)
        };
        assert_eq!([chosen("0-1", "0-1", ""), chosen("0-1", "1", "")], [Some(1), Some(0)]);
        assert_eq!(chosen("0-3", "0-3", "3"), Some(2));
        assert_eq!([chosen("0-1", "0-1", "1"), chosen("0", "0", "")], [None, None]);
    }
}
