//! The role that the policy in force gives for SQL on a server.

use std::path::Path;

use numasteer_linux::steering::container::is_same_file;
use numasteer_linux::tuning::Root;
use numasteer_linux::tuning::policy_files::{Loader, Writers};
use numasteer_model::policy::EngineMode;
use numasteer_model::status::Status;

use crate::discover::Postmaster;
use crate::launch;
use crate::lineup::{self, Known, Member};

const SERVICE_POLICY: &str = "/etc/numasteer/policy.yaml";

/// `engine.sql_user` of the daemon's policy, or with no daemon of the service's file. A policy
/// that is about another server, or that does not load, names none.
pub fn policy_role(
    server: &Postmaster,
    daemon: Option<&Status>,
    state_dir: &Path,
) -> Option<String> {
    let source = daemon.map_or(SERVICE_POLICY, |status| &status.policy_source);
    let overrides = daemon.into_iter().flat_map(|status| status.overrides.clone());
    let loaded = Loader::new(overrides, Writers::Anyone).load(source, &Root::live());
    let policies = loaded.ok()?.policy;
    if policies.has_clusters {
        let members = lineup::members(&policies, &Known::look(state_dir), state_dir);
        let is_meant = |it: &&Member| {
            is_same_file(launch::data_dir(&it.policy, &it.state_dir), &server.data_dir)
        };
        let only = if let [only] = &members[..] { Some(only) } else { None };
        let member = members
            .iter()
            .find(is_meant)
            .or(only.filter(|it| it.policy.engine.data_dir.is_none()))?;
        return member.policy.engine.sql_user.clone();
    }
    let policy = policies.defaults;
    let in_policy = || match policy.engine.mode {
        EngineMode::Launch => Some(launch::data_dir(&policy, state_dir)),
        _ => policy.engine.data_dir.clone(),
    };
    let data_dir = daemon.and_then(|status| status.first().engine.data_dir.clone());
    let is_meant =
        data_dir.or_else(in_policy).is_none_or(|dir| is_same_file(dir, &server.data_dir));
    policy.engine.sql_user.filter(|_| is_meant)
}
