//! The host-wide limit on C-state latency, which lasts only while a file is held open.
//!
//! `cpu_latency` is set for each CPU in sysfs, where it outlives the daemon. The daemon also
//! holds this limit, which covers CPUs that come online later and kernels without those files.

use std::fs::File;
use std::io::Write;

use numasteer_linux::tuning::Root;
use numasteer_linux::{Context, Result};
use numasteer_model::host::catalog::CPU_LATENCY;
use numasteer_model::host::{Target, Wanted};
use numasteer_model::policy::ClusterPolicy;

const DEVICE: &str = "/dev/cpu_dma_latency";

/// Dropping it lifts the limit.
#[derive(Debug)]
pub struct Held {
    _request: File,
}

/// `None` if the policy sets no limit. Call it after each apply, and drop it at a rollback.
pub fn hold(root: &Root, policy: &ClusterPolicy) -> Result<Option<Held>> {
    let limit: i32 = match policy.host.settings.get(&Target::Sysfs(CPU_LATENCY.into())) {
        Some(Wanted::Exactly(limit)) if root.is_live() && limit != "0" => {
            limit.parse().unwrap_or(0)
        }
        _ => return Ok(None),
    };
    let mut request = File::options().write(true).open(DEVICE).at(DEVICE)?;
    request.write_all(&limit.to_ne_bytes()).at(DEVICE)?;
    Ok(Some(Held { _request: request }))
}
