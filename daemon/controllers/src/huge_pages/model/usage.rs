//! How much of a segment is on huge pages, and what keeps it off them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Bytes;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub segment_bytes: Bytes,
    /// Whether it is in the reserved pool, and so wholly on huge pages.
    pub is_reserved: bool,
    /// Whether the server maps it at a huge page's boundary. Only then do huge pages help.
    pub is_aligned: bool,
    /// The part that is in memory.
    pub used_bytes: Option<Bytes>,
    pub huge_bytes: Option<Bytes>,
    /// Why those two are unavailable.
    pub unavailable_reason: Option<String>,
    /// Of the postmaster and its children.
    pub page_table_bytes: Option<Bytes>,
    pub processes: usize,
    /// Why it cannot be put on transparent huge pages while it runs.
    pub obstacle: Option<Obstacle>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    NoKernelSupport,
    OldKernel,
    PagesTooLarge,
    Denied,
    DisabledForServer,
    /// A restart is all that it takes.
    NeedsRestart,
    /// It takes `host.hugepages: transparent`, and then a restart.
    HostDoesNotAlign,
}

/// What the kernel offers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kernel {
    /// `None` without transparent huge pages.
    pub page_size: Option<Bytes>,
    pub can_collapse: bool,
    /// The chosen word of `shmem_enabled`, or of that page size's own where it overrides it.
    pub shmem: String,
}

/// Collapsing holds up the backends that use a page until it has been copied.
const LARGEST_PAGE: Bytes = Bytes::mib(2);

impl Usage {
    /// Of the part that is in memory.
    pub fn share(&self) -> Option<f64> {
        let (huge, used) = self.huge_bytes.zip(self.used_bytes.filter(|used| used.0 > 0))?;
        Some(huge.0 as f64 / used.0 as f64)
    }
}

impl Kernel {
    /// `is_disabled` is whether the server was started with transparent huge pages turned off.
    pub fn obstacle(&self, is_aligned: bool, is_disabled: bool) -> Option<Obstacle> {
        Some(match self.page_size {
            None => Obstacle::NoKernelSupport,
            _ if !self.can_collapse => Obstacle::OldKernel,
            Some(size) if size > LARGEST_PAGE => Obstacle::PagesTooLarge,
            _ if self.shmem == "deny" => Obstacle::Denied,
            _ if is_disabled => Obstacle::DisabledForServer,
            _ if is_aligned => return None,
            _ if self.shmem == "never" => Obstacle::HostDoesNotAlign,
            _ => Obstacle::NeedsRestart,
        })
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoKernelSupport => {
                "this kernel has no transparent huge pages; `host.hugepages: auto` reserves a pool"
            }
            Self::OldKernel => {
                "huge pages with no pool need Linux 6.1 or later (MADV_COLLAPSE); on this kernel, \
                 `host.hugepages: auto` reserves a pool"
            }
            Self::PagesTooLarge => {
                "this kernel's transparent huge pages are over 2 MB, too large to copy while the \
                 server runs; `host.hugepages: auto` reserves a pool"
            }
            Self::Denied => {
                "the host has `deny` in /sys/kernel/mm/transparent_hugepage/shmem_enabled"
            }
            Self::DisabledForServer => {
                "the server was started with transparent huge pages disabled (PR_SET_THP_DISABLE)"
            }
            Self::NeedsRestart => {
                "the server started before the kernel aligned shared memory for huge pages; it \
                 needs one ordinary restart, at a time of your choice"
            }
            Self::HostDoesNotAlign => {
                "the kernel does not align shared memory for huge pages (shmem_enabled is never); \
                 set `host.hugepages: transparent`, then restart the server once"
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restart_is_advised_only_where_it_would_help() {
        let kernel = |shmem: &str| Kernel {
            page_size: Some(Bytes::mib(2)),
            can_collapse: true,
            shmem: shmem.into(),
        };
        let large = Kernel { page_size: Some(Bytes::mib(512)), ..kernel("advise") };
        for (kernel, is_aligned, obstacle) in [
            (kernel("never"), true, None),
            (kernel("advise"), false, Some(Obstacle::NeedsRestart)),
            (kernel("never"), false, Some(Obstacle::HostDoesNotAlign)),
            (kernel("deny"), true, Some(Obstacle::Denied)),
            (kernel("deny"), false, Some(Obstacle::Denied)),
            (Kernel { can_collapse: false, ..kernel("advise") }, false, Some(Obstacle::OldKernel)),
            (large, false, Some(Obstacle::PagesTooLarge)),
            (Kernel::default(), false, Some(Obstacle::NoKernelSupport)),
        ] {
            assert_eq!(kernel.obstacle(is_aligned, false), obstacle, "{kernel:?}");
        }
        assert_eq!(kernel("advise").obstacle(false, true), Some(Obstacle::DisabledForServer));
    }
}
