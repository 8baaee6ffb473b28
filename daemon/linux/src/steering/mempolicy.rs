//! The memory policy and page migration calls, which nix does not wrap.

use std::ptr;

use libc::{c_int, c_ulong};
use nix::errno::Errno;
use numasteer_model::{NodeId, NodeSet, Pid};

use super::mask::Mask;
use crate::{Context, Error, Result};

const MPOL_F_ADDR: c_ulong = 1 << 1;
/// `MAX_NUMNODES` is at most 1024, and a policy cannot be read into a shorter mask.
const MOST_NODES: usize = 1024;
/// The calling process, to `move_pages`.
pub(super) const OURSELVES: Pid = Pid(0);

#[derive(Clone, Copy)]
#[repr(i32)]
pub(super) enum Sharing {
    /// Only pages that no other process maps.
    Exclusive = 1 << 1,
    Any = 1 << 2,
}

/// What the kernel confirms after a move.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moved {
    pub arrived: u64,
    pub refused: u64,
}

/// The node of the page at each address; `None` where `pid` has none mapped.
pub fn nodes_of(pid: Pid, addresses: &[u64]) -> Result<Vec<Option<NodeId>>> {
    let status =
        move_pages(pid, addresses, None, 0).doing("asking where pages are (move_pages)")?;
    Ok(status.into_iter().map(|node| u32::try_from(node).ok().map(NodeId)).collect())
}

pub(super) fn migrate(pid: Pid, moves: &[(u64, NodeId)], sharing: Sharing) -> Result<Moved> {
    migrate_and_map(pid, moves, sharing, || Ok(()))
}

/// `map_again` runs between the move and the question where the pages are.
pub(super) fn migrate_and_map(
    pid: Pid,
    moves: &[(u64, NodeId)],
    sharing: Sharing,
    map_again: impl FnOnce() -> Result<()>,
) -> Result<Moved> {
    let (addresses, targets): (Vec<u64>, Vec<c_int>) =
        moves.iter().map(|&(address, node)| (address, node.0 as c_int)).unzip();
    match move_pages(pid, &addresses, Some(&targets), sharing as c_int) {
        Ok(_) | Err(Errno::ENOMEM | Errno::EBUSY | Errno::EAGAIN) => {}
        Err(error) => return Err(error).doing("moving pages (move_pages needs CAP_SYS_NICE)"),
    }
    map_again()?;
    // After one failure the kernel leaves the other results unset, so ask again.
    let found = nodes_of(pid, &addresses)?;
    let arrived =
        found.iter().zip(moves).filter(|(now, (_, target))| **now == Some(*target)).count();
    Ok(Moved { arrived: arrived as u64, refused: (moves.len() - arrived) as u64 })
}

fn move_pages(
    pid: Pid,
    addresses: &[u64],
    targets: Option<&[c_int]>,
    flags: c_int,
) -> nix::Result<Vec<c_int>> {
    assert!(targets.is_none_or(|targets| targets.len() == addresses.len()));
    let pages: Vec<usize> = addresses.iter().map(|&address| address as usize).collect();
    let mut status = vec![-libc::ENOENT; pages.len()];
    let targets = targets.map_or(ptr::null(), <[c_int]>::as_ptr);
    // SAFETY: all three arrays have the count's length. The addresses are looked up, never
    // dereferenced, and migration leaves a page's content as it is.
    let result = unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            pid.0,
            pages.len(),
            pages.as_ptr(),
            targets,
            status.as_mut_ptr(),
            flags,
        )
    };
    Errno::result(result).map(|_| status)
}

/// Interleaves the future pages of one of our own mappings, and reads the policy back.
/// With no nodes, it removes the policy.
pub(super) fn interleave(address: u64, length: u64, nodes: &NodeSet) -> Result<()> {
    let bind = |mode: c_int, nodes: &NodeSet| {
        let mask = Mask::of(nodes);
        // SAFETY: the mask holds `maxnode` bits. A policy changes no memory's content.
        let result = unsafe {
            libc::syscall(
                libc::SYS_mbind,
                address,
                length,
                mode,
                mask.0.as_ptr(),
                Mask::maxnode(nodes),
                0,
            )
        };
        Errno::result(result).doing("setting the segment's memory policy (mbind)")
    };
    let wanted = if nodes.is_empty() { libc::MPOL_DEFAULT } else { libc::MPOL_INTERLEAVE };
    if nodes.is_empty() {
        // A new mapping has the default policy already, so the kernel would skip setting it.
        bind(libc::MPOL_LOCAL, nodes)?;
    }
    bind(wanted, nodes)?;
    let (mode, taken) = policy_at(address)?;
    if (mode, &taken) != (wanted, nodes) {
        let why = format!("asked for nodes {nodes}, the kernel took {taken}");
        return Err(Error::invalid("the segment's memory policy", why));
    }
    Ok(())
}

/// The mode and the nodes of the policy of one of our own mappings.
pub(super) fn policy_at(address: u64) -> Result<(c_int, NodeSet)> {
    let (mut mode, mut mask): (c_int, _) = (0, Mask::with_room_for(MOST_NODES));
    // SAFETY: the kernel writes one int, and at most `MOST_NODES` bits, which the mask holds.
    let result = unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut mode,
            mask.0.as_mut_ptr(),
            MOST_NODES,
            address,
            MPOL_F_ADDR,
        )
    };
    Errno::result(result).doing("reading the segment's memory policy")?;
    Ok((mode, mask.ids()))
}

/// Pages that `work` touches first come from `node`, or from another if that one is full.
pub(super) fn preferring<T>(node: NodeId, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let set = |mode: c_int, nodes: &NodeSet| {
        let mask = Mask::of(nodes);
        // SAFETY: the mask holds `maxnode` bits. The policy is this thread's alone.
        let result = unsafe {
            libc::syscall(libc::SYS_set_mempolicy, mode, mask.0.as_ptr(), Mask::maxnode(nodes))
        };
        Errno::result(result).doing("choosing a node for new pages (set_mempolicy)")
    };
    set(libc::MPOL_PREFERRED, &NodeSet::single(node))?;
    let outcome = work();
    set(libc::MPOL_DEFAULT, &NodeSet::new())?;
    outcome
}
