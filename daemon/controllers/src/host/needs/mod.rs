//! Asking PostgreSQL what it needs from the host, without touching its data directory.

mod last_run;
mod pool_users;
mod together;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::{Gid, Uid};
use numasteer_linux::Context;
use numasteer_linux::steering::maps::Segment;
use numasteer_linux::steering::{affinity, limits, process};
use numasteer_linux::tuning::{Root, hugetlb_limit, topology};
use numasteer_model::bounds::Bounds;
use numasteer_model::layout::Layout;
use numasteer_model::policy::{ClusterPolicy, EngineMode, HugePages, HugePool, Selection};
use numasteer_model::status::EngineNeeds;
use numasteer_model::{Bytes, NodeSet, Pid};
use numasteer_postgres::account::Account;
use numasteer_postgres::attachment::Attachment;
use numasteer_postgres::discover::{Postmaster, cluster_version};
use numasteer_postgres::install::Installation;
use numasteer_postgres::launch::{self, Launch};
use numasteer_postgres::scratch::Scratch;
use numasteer_postgres::settings::{self, NextStart, Settings};
use numasteer_postgres::{Error, Result, estimate, vouch};

use self::last_run::LastRun;
pub use self::pool_users::pool_users;

/// What the engine needs, and the size and place of the huge pages that it can take.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Demand {
    pub needs: EngineNeeds,
    page_size: Option<Bytes>,
    nodes: Option<NodeSet>,
    /// Under several data directories.
    disks: Option<Vec<String>>,
    /// The clusters that the huge pages leave out, each with the reason.
    pub left_out: Vec<String>,
    /// Of the attached servers that run, each with its state directory.
    runs: Vec<(PathBuf, LastRun)>,
}

impl From<EngineNeeds> for Demand {
    fn from(needs: EngineNeeds) -> Self {
        Self { needs, ..Self::default() }
    }
}

/// The `needs` of [`Demand::of`].
pub fn engine_needs(policy: &ClusterPolicy, state_dir: &Path) -> Result<EngineNeeds> {
    Demand::of(policy, state_dir).map(|demand| demand.needs)
}

impl Demand {
    /// Changes nothing. A size that cannot be had is no error: `reason` then says why. Beside a
    /// size, `reason` says why the server will not use the policy's pool. The size is asked for
    /// only when the policy wants huge pages, because that runs PostgreSQL's programs.
    pub fn of(policy: &ClusterPolicy, state_dir: &Path) -> Result<Self> {
        let (data_dir, server) = cluster(policy, state_dir);
        let running =
            server.as_ref().ok().and_then(|server| Segment::find(server.as_ref()?.pid).ok());
        let pool = policy.host.huge_pool();
        let present = running.as_ref().filter(|_| pool.is_some());
        let nodes = present.and_then(|segment| own_nodes(segment.postmaster, policy));
        let is_attached = policy.engine.mode == EngineMode::Attach && running.is_some();
        let next = match (pool, server, &data_dir) {
            (None, ..) => Err(Error::Refused("the policy wants no huge pages".into())),
            _ if policy.engine.mode == EngineMode::Launch => {
                Launch::plan(policy, state_dir).and_then(|launch| launch.next_start())
            }
            (_, Ok(Some(server)), _) => of_running(&server, policy, running.as_ref()),
            (_, Ok(None), Some(dir)) => last_run::at_least(of_stopped(dir, policy), dir, state_dir),
            (_, Ok(None), None) => Err(Error::Refused(
                "no PostgreSQL is running, and engine.data_dir names none".into(),
            )),
            (_, Err(why), _) => Err(why),
        };
        let usual_page_size = hugetlb_limit::default_page_size(&Root::live());
        let reason = match &next {
            Ok(next) => pool.and_then(|pool| why_unused(pool, next, usual_page_size)),
            Err(why) => Some(why.to_string()),
        };
        let next = next.ok();
        let run = data_dir.clone().zip(next.clone()).filter(|_| is_attached);
        let run = run.map(|(data_dir, next)| (state_dir.into(), LastRun { data_dir, next }));
        Ok(Self {
            page_size: next.as_ref().filter(|_| reason.is_none()).and_then(|next| next.page_size),
            nodes,
            disks: None,
            left_out: Vec::new(),
            runs: run.into_iter().collect(),
            needs: EngineNeeds {
                data_dir,
                reason,
                segment_bytes: next.map(|next| next.size),
                running: running.as_ref().map(Segment::status),
            },
        })
    }

    /// Sizing takes seconds. The pages of a server that started meanwhile would be taken for
    /// another program's, and reserved a second time.
    fn with_present_segment(mut self) -> Self {
        let server = self.needs.data_dir.as_ref().and_then(|dir| Postmaster::of(dir).ok()?);
        let segment = server.and_then(|server| Segment::find(server.pid).ok());
        self.needs.running = segment.map(|segment| segment.status());
        self
    }

    /// Stores the sizes of the attached servers that run, for when they are down.
    pub fn remember(&self) -> Result<()> {
        self.runs.iter().try_for_each(|(state_dir, run)| run.store(state_dir))
    }

    /// `policy`, with the server's `huge_page_size` and nodes where it leaves those open. A pool
    /// of a fixed size with no engine may be for something else.
    pub fn fitted(&self, policy: &ClusterPolicy) -> ClusterPolicy {
        let mut policy = policy.clone();
        if let Some(HugePages::Pool(pool)) = &mut policy.host.hugepages
            && (pool.size.is_none() || policy.engine.mode != EngineMode::None)
        {
            pool.page_size = pool.page_size.or(self.page_size);
            if let (Selection::All, Some(nodes)) = (&pool.nodes, &self.nodes) {
                pool.nodes = Selection::Only(nodes.clone());
            }
        }
        let disks = self.disks.clone().map(Selection::Only);
        policy.host.disks = policy.host.disks.or(disks);
        policy
    }
}

/// With no engine of ours, the host is tuned for whichever cluster runs on it.
fn cluster(
    policy: &ClusterPolicy,
    state_dir: &Path,
) -> (Option<PathBuf>, Result<Option<Postmaster>>) {
    let (named, last) = match (policy.engine.mode, &policy.engine.data_dir) {
        (EngineMode::Launch, _) => (Some(launch::data_dir(policy, state_dir)), None),
        (EngineMode::Attach, None) => (None, Attachment::load(state_dir)),
        (_, named) => (named.clone(), None),
    };
    let server =
        last.as_ref().map_or_else(|| vouch::attachable(named.as_deref()), |it| it.server());
    let found = server.as_ref().ok().and_then(|server| Some(server.as_ref()?.data_dir.clone()));
    let is_stranger = named.is_none()
        && match &server {
            Ok(Some(server)) => !vouch::by_host(server),
            _ => last.as_ref().is_some_and(|last| !last.is_vouched()),
        };
    match named.or(found).or(last.map(|last| last.data_dir)) {
        Some(dir) if is_stranger => {
            (None, Err(Error::Refused(format!("{} {}", dir.display(), vouch::WHY_STRANGER))))
        }
        dir => (dir, server),
    }
}

/// The nodes that its operator keeps a server to. Huge pages anywhere else would be remote to it
/// after its next start, or out of its reach.
fn own_nodes(postmaster: Pid, policy: &ClusterPolicy) -> Option<NodeSet> {
    let machine = topology::read(&Root::live()).ok()?.without_our_limits();
    let (mask, layout) = (affinity::get(postmaster).ok()?, Layout::resolve(policy, &machine).ok()?);
    let is_our_limit = layout.limits_cpus && mask == layout.engine_cpus;
    let bound_to = limits::policy_nodes(postmaster).ok()?;
    let bounds = Bounds {
        cpus: if is_our_limit { machine.online_cpus() } else { mask },
        memory: limits::within_cpuset(limits::memory_nodes(postmaster).ok()?, bound_to.as_ref()),
    };
    bounds.memory_nodes(policy, &machine)
}

fn why_unused(pool: &HugePool, next: &NextStart, usual: Option<Bytes>) -> Option<String> {
    next.why_small_pages().map(String::from).or_else(|| {
        let (ours, theirs) = pool.page_size.zip(next.page_size.or(usual))?;
        (ours != theirs).then(|| {
            format!("PostgreSQL asks for {theirs} pages until its huge_page_size is {ours}")
        })
    })
}

/// By its own program where we may run that, or else from what it says, or else as it is now.
fn of_running(
    server: &Postmaster,
    policy: &ClusterPolicy,
    now: Option<&Segment>,
) -> Result<NextStart> {
    let session =
        || server.endpoint().with_role(policy.engine.sql_user.as_deref()).connect_anywhere();
    let exactly = || {
        let mut settings = settings::on_command_line(&process::arguments(server.pid)?);
        // A relative path was relative to a directory that the server has left.
        if !settings.get("config_file").is_some_and(|file| file.starts_with('/')) {
            let shown = || Ok(session()?.query_one("SHOW config_file", &[])?.try_get(0)?);
            let file = shown().unwrap_or_else(|_: Error| config_file(&server.data_dir));
            settings.insert("config_file".into(), file);
        }
        let major = cluster_version(&server.data_dir)?;
        let installation = Installation { bin_dir: server.bin_dir.clone(), major };
        Scratch::of_cluster(&server.owner, &installation, settings, &server.data_dir)?.next_start()
    };
    if server.bin_dir.is_absolute()
        && let Ok(next) = exactly().inspect_err(|why| log::debug!("sizing from SQL, since {why}"))
    {
        return Ok(next);
    }
    match (session(), now) {
        (Ok(mut client), _) => estimate::next_start(&mut client, now.map(Segment::size)),
        (Err(_), Some(now)) => Ok(NextStart {
            size: now.size(),
            huge_pages: "try".into(),
            is_system_v: false,
            page_size: now.has_huge_pages().then_some(now.page_size),
        }),
        (Err(why), None) => Err(why),
    }
}

/// From its files alone: its manager's command line is not known until it runs.
fn of_stopped(data_dir: &Path, policy: &ClusterPolicy) -> Result<NextStart> {
    let data_dir = &std::path::absolute(data_dir).at(data_dir)?;
    let major = cluster_version(data_dir)?;
    let about = fs::metadata(data_dir).at(data_dir)?;
    let owner = Account::for_engine(&policy.engine).or_else(|why| match about.uid() {
        uid if uid == 0 || policy.engine.user.is_some() => Err(why),
        uid => Ok(Account::unnamed(Uid::from_raw(uid), Gid::from_raw(about.gid()))),
    })?;
    let installation = Installation::of_version(policy.engine.bin_dir.as_deref(), major)?;
    let settings = Settings::from([("config_file".into(), config_file(data_dir))]);
    let mut scratch = Scratch::of_cluster(&owner, &installation, settings, data_dir)?;
    // The cluster may be a container's, whose code must not get to run on the host.
    scratch.set("dynamic_library_path", "$libdir");
    let libraries = scratch.ask("shared_preload_libraries")?;
    if names_a_path(&libraries) {
        return Err(Error::Refused(format!(
            "it preloads {libraries:?} from outside PostgreSQL's own libraries, so it is sized \
             only while it runs"
        )));
    }
    scratch.next_start()
}

fn names_a_path(libraries: &str) -> bool {
    libraries.split(',').any(|library| {
        let library = library.trim().trim_matches('"');
        library.strip_prefix("$libdir/").unwrap_or(library).contains('/')
    })
}

fn config_file(data_dir: &Path) -> String {
    let apart = settings::debian_config_file(Path::new("/etc/postgresql"), data_dir);
    apart.unwrap_or_else(|| data_dir.join("postgresql.conf")).display().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMALL: Option<Bytes> = Some(Bytes::mib(2));
    const LARGE: Option<Bytes> = Some(Bytes::gib(1));

    #[test]
    fn a_pool_of_another_page_size_than_the_servers_goes_unused() {
        let unused = |ours, page_size| {
            let (size, huge_pages) = (Bytes::gib(8), "try".into());
            let next = NextStart { size, huge_pages, is_system_v: false, page_size };
            why_unused(&HugePool { page_size: ours, ..HugePool::default() }, &next, SMALL)
        };
        assert_eq!(
            [unused(None, LARGE), unused(LARGE, LARGE), unused(SMALL, None)],
            [None, None, None]
        );
        assert!(unused(LARGE, None).unwrap().contains("asks for 2MB pages"));
    }

    #[test]
    fn the_servers_page_size_fills_in_for_the_policys() {
        let fitted = |mode, size, page_size| {
            let mut policy = ClusterPolicy::default();
            policy.engine.mode = mode;
            let pool = HugePool { size, page_size, ..HugePool::default() };
            policy.host.hugepages = Some(HugePages::Pool(pool));
            let demand = Demand { page_size: LARGE, ..Demand::default() };
            demand.fitted(&policy).host.huge_pool().unwrap().page_size
        };
        assert_eq!(fitted(EngineMode::Attach, None, None), LARGE);
        assert_eq!(fitted(EngineMode::Attach, None, SMALL), SMALL);
        assert_eq!(fitted(EngineMode::None, Some(Bytes::gib(4)), None), None);
    }

    #[test]
    fn only_postgresqls_own_libraries_are_loaded_for_a_stopped_cluster() {
        assert!(!names_a_path("pg_stat_statements, \"$libdir/auto_explain\""));
        assert!(names_a_path("a, /srv/volume/b") && names_a_path("$libdir/../../b"));
    }
}
