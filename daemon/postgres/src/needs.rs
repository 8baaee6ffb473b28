//! Asking PostgreSQL what it needs from the host.

use std::path::Path;

use numasteer_linux::steering::maps::Segment;
use numasteer_model::Bytes;
use numasteer_model::policy::{EngineMode, HugePages, Policy};
use numasteer_model::status::EngineNeeds;

use crate::discover::{self, Postmaster};
use crate::launch::{self, Launch};
use crate::{Error, Result};

/// Changes nothing. A size that cannot be had is no error: `reason` then says why. The size is
/// asked for only when the policy wants huge pages, because that runs PostgreSQL's programs.
pub fn engine_needs(policy: &Policy, state_dir: &Path) -> Result<EngineNeeds> {
    let (data_dir, server) = match policy.engine.mode {
        EngineMode::Launch => {
            let data_dir = launch::data_dir(policy, state_dir);
            let server = Postmaster::of(&data_dir);
            (Some(data_dir), server)
        }
        // With no engine of ours, the host is tuned for whichever cluster runs on it.
        EngineMode::Attach | EngineMode::None => {
            let named = policy.engine.data_dir.clone();
            let server = discover::attachable(named.as_deref());
            let found =
                server.as_ref().ok().and_then(|server| Some(server.as_ref()?.data_dir.clone()));
            (named.or(found), server)
        }
    };
    let running = server.as_ref().ok().and_then(|server| Segment::find(server.as_ref()?.pid).ok());
    let size = match policy.host.hugepages {
        None | Some(HugePages::Off) => Err(Error::Refused("the policy wants no huge pages".into())),
        Some(_) => {
            server.and_then(|server| segment_size(policy, state_dir, server, running.as_ref()))
        }
    };
    Ok(EngineNeeds {
        data_dir,
        reason: size.as_ref().err().map(Error::to_string),
        segment_bytes: size.ok(),
        running: running.as_ref().map(Segment::status),
    })
}

fn segment_size(
    policy: &Policy,
    state_dir: &Path,
    server: Option<Postmaster>,
    running: Option<&Segment>,
) -> Result<Bytes> {
    let launching = policy.engine.mode == EngineMode::Launch;
    match server {
        // Its files or the policy may have changed since it started.
        Some(_) if launching => Launch::plan(policy, state_dir)?.segment_size(),
        Some(server) => {
            shown_size(&server, policy).or_else(|why| running.map(Segment::size).ok_or(why))
        }
        None if launching || policy.engine.data_dir.is_some() => {
            Launch::plan(policy, state_dir)?.segment_size()
        }
        None => {
            Err(Error::Refused("no PostgreSQL is running, and engine.data_dir names none".into()))
        }
    }
}

fn shown_size(server: &Postmaster, policy: &Policy) -> Result<Bytes> {
    let endpoint = server.endpoint().with_role(policy.engine.sql_user.as_deref());
    let query = "SELECT pg_size_bytes(current_setting('shared_memory_size'))";
    let bytes: i64 = endpoint.connect_anywhere()?.query_one(query, &[])?.try_get(0)?;
    Ok(Bytes(bytes.unsigned_abs()))
}
