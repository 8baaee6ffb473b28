//! The servers that could not start again if a huge page pool were taken away.

use std::path::{Path, PathBuf};

use numasteer_linux::steering::maps::Segment;
use numasteer_linux::tuning::{Root, hugetlb_limit};
use numasteer_model::policy::ClusterPolicy;
use numasteer_postgres::discover::{self, Postmaster};
use numasteer_postgres::settings::NextStart;
use numasteer_postgres::{lineup, vouch};

use super::last_run::LastRun;
use super::{of_running, of_stopped};
use crate::host::rollback::PoolUser;

/// Those that run on huge pages, and attached ones that are down and last ran with `huge_pages = on`.
pub fn pool_users(state_dir: &Path) -> Vec<PoolUser> {
    let running = discover::running_clusters().into_iter().filter_map(running_user);
    let last_runs = lineup::state_dirs(state_dir).into_iter().filter_map(|it| LastRun::load(&it));
    running.chain(last_runs.filter_map(stopped_user)).collect()
}

fn running_user(mut server: Postmaster) -> Option<PoolUser> {
    let segment = Segment::find(server.pid).ok().filter(Segment::has_huge_pages)?;
    // A stranger is asked in SQL: its programs are not ours to run.
    if !vouch::by_host(&server) {
        server.bin_dir = PathBuf::new();
    }
    let next = of_running(&server, &ClusterPolicy::default(), None).ok();
    next.as_ref().is_none_or(insists).then(|| PoolUser {
        data_dir: server.data_dir,
        page_size: segment.page_size,
        is_certain: next.is_some(),
    })
}

fn stopped_user(LastRun { data_dir, next: last }: LastRun) -> Option<PoolUser> {
    let is_stopped =
        || data_dir.join("PG_VERSION").exists() && matches!(Postmaster::of(&data_dir), Ok(None));
    if !insists(&last) || !is_stopped() {
        return None;
    }
    let page_size = last.page_size.or_else(|| hugetlb_limit::default_page_size(&Root::live()))?;
    let next = of_stopped(&data_dir, &ClusterPolicy::default()).ok();
    let user = PoolUser { data_dir, page_size, is_certain: next.is_some() };
    next.as_ref().is_none_or(insists).then_some(user)
}

fn insists(next: &NextStart) -> bool {
    next.huge_pages == "on"
}
