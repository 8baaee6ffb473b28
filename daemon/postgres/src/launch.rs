//! How a policy's engine is started: its cluster, its programs and its command line.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use numasteer_linux::Context;
use numasteer_linux::steering::{container, load, process};
use numasteer_linux::tuning::{Root, hugetlb_limit};
use numasteer_model::Bytes;
use numasteer_model::policy::ClusterPolicy;

use crate::account::Account;
use crate::discover::{Postmaster, cluster_version};
use crate::error::output_of;
use crate::install::Installation;
use crate::scratch::Scratch;
use crate::selinux::{self, Label};
use crate::service::{self, Service, Started};
use crate::settings::{NextStart, WOULD_NOT_START, argument, debian_config_file};
use crate::vacancy::{self, Signature};
use crate::{Error, Result};

pub const UNIT: &str = "numasteer-engine";

/// A setting that PostgreSQL ignores. On a server's command line it says that we launched it.
const MARK: &str = "numasteer.launched";

/// The same for a standby of ours.
pub const STANDBY_MARK: &str = "numasteer.standby";
/// When memory runs out, the standby goes before any process of its primary.
const STANDBY_PROPERTIES: [&str; 2] = ["OOMScoreAdjust=500", "Environment=PG_OOM_ADJUST_VALUE=500"];

const UNIT_PROPERTIES: [&str; 11] = [
    "Delegate=yes",
    // A fast shutdown, through the postmaster, with time for its checkpoint.
    "KillMode=mixed",
    "KillSignal=SIGINT",
    "TimeoutStopSec=1h",
    // The postmaster is spared by the OOM killer, and gives its children the usual score.
    "OOMScoreAdjust=-900",
    "Environment=PG_OOM_ADJUST_FILE=/proc/self/oom_score_adj PG_OOM_ADJUST_VALUE=0",
    "OOMPolicy=continue",
    "TasksMax=infinity",
    // With io_method = io_uring, each possible backend has a ring: a descriptor, and locked memory.
    "LimitNOFILE=65536:524288",
    "LimitMEMLOCK=1G",
    // Stopped before its file systems and its clients' network go away.
    "After=local-fs.target remote-fs.target network.target",
];

#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub account: Account,
    pub installation: Installation,
    pub data_dir: PathBuf,
    /// Whether the cluster is ours to create.
    private: bool,
    socket_dir: Option<PathBuf>,
    settings: BTreeMap<String, String>,
    log_file: PathBuf,
}

/// Where the policy's cluster is.
pub fn data_dir(policy: &ClusterPolicy, state_dir: &Path) -> PathBuf {
    absolute(&policy.engine.data_dir.clone().unwrap_or_else(|| state_dir.join("cluster")))
}

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.into())
}

impl Launch {
    /// Reads what it needs and changes nothing.
    pub fn plan(policy: &ClusterPolicy, state_dir: &Path) -> Result<Self> {
        let engine = &policy.engine;
        let private = engine.data_dir.is_none();
        let data_dir = data_dir(policy, state_dir);
        let major =
            if private && !data_dir.exists() { None } else { Some(cluster_version(&data_dir)?) };
        let mut settings = policy.server_settings();
        let mut socket_dir = engine.socket_dir.as_deref().map(absolute);
        if private {
            settings.entry("listen_addresses".into()).or_default();
            if !settings.contains_key("unix_socket_directories") {
                socket_dir.get_or_insert_with(|| absolute(&state_dir.join("socket")));
            }
        } else if let Some(file) = debian_config_file(Path::new("/etc/postgresql"), &data_dir) {
            settings.entry("config_file".into()).or_insert_with(|| file.display().to_string());
        }
        if let Some(dir) = &socket_dir {
            let quoted = format!("\"{}\"", dir.display().to_string().replace('"', "\"\""));
            settings.insert("unix_socket_directories".into(), quoted);
        }
        settings.extend(engine.port.map(|port| ("port".into(), port.to_string())));
        settings.insert(MARK.into(), "on".into());
        Ok(Self {
            account: Account::for_engine(engine)?,
            installation: Installation::find(engine.bin_dir.as_deref(), major)?,
            log_file: state_dir.join("engine.log"),
            data_dir,
            private,
            socket_dir,
            settings,
        })
    }

    /// Creates the private cluster if it is missing, and starts the server, unless another may
    /// be using its directory.
    pub fn start(&self) -> Result<Started> {
        self.start_after(None)
    }

    /// As [`start`](Self::start), knowing the last server that we started there.
    pub fn start_after(&self, predecessor: Option<Signature>) -> Result<Started> {
        if self.private && !self.data_dir.exists() {
            self.create_cluster()?;
        }
        vacancy::check(&self.data_dir, predecessor)?;
        self.check_hugetlb_limit()?;
        if let Some(dir) = self.socket_dir.as_deref().filter(|dir| !dir.exists()) {
            service::create_dir(&self.account, dir)?;
            selinux::label(dir, Label::Sockets);
        }
        let as_standby =
            STANDBY_PROPERTIES.iter().filter(|_| self.settings.contains_key(STANDBY_MARK));
        let service = Service {
            name: UNIT.into(),
            description: "PostgreSQL, launched by numasteer".into(),
            account: self.account.clone(),
            program: self.installation.program("postgres"),
            arguments: self.arguments(),
            properties: UNIT_PROPERTIES.iter().chain(as_standby).map(|it| it.to_string()).collect(),
            log_file: self.log_file.clone(),
        };
        service.start()
    }

    /// The size of the segment that [`start`](Self::start) would make, by the server's own sums.
    /// It fails on settings that the server would refuse, and leaves the data directory alone.
    pub fn segment_size(&self) -> Result<Bytes> {
        let mut scratch = self.scratch()?;
        let next = scratch.next_start()?;
        if !next.would_start() {
            return Err(Error::Refused(WOULD_NOT_START.into()));
        }
        scratch.check_tls(&self.data_dir)?;
        Ok(next.size)
    }

    pub fn next_start(&self) -> Result<NextStart> {
        self.scratch()?.next_start()
    }

    fn scratch(&self) -> Result<Scratch> {
        let Self { account, installation, .. } = self;
        if self.private && !self.data_dir.exists() {
            let initdb = |dir: &Path| self.initdb(dir, &["--no-sync"]);
            return Scratch::of_new_cluster(account, installation, self.settings.clone(), initdb);
        }
        Scratch::of_cluster(account, installation, self.settings.clone(), &self.data_dir)
    }

    /// Only a server that would get huge pages is at risk; `try` with too few takes small ones.
    fn check_hugetlb_limit(&self) -> Result<()> {
        let root = Root::live();
        if !hugetlb_limit::exists(&root) {
            return Ok(());
        }
        let next = self.next_start()?;
        if next.why_small_pages().is_some()
            || (next.huge_pages == "try" && load::huge_page_pools()? < next.size)
        {
            return Ok(());
        }
        Ok(hugetlb_limit::check(&root, next.size, next.page_size)?)
    }

    /// The policy keys in which `server` differs from what would be launched now.
    pub fn pending_restart(&self, server: &Postmaster) -> Vec<String> {
        let running = launch_settings(server).unwrap_or_default();
        let names: BTreeSet<&String> = running.keys().chain(self.settings.keys()).collect();
        let changed =
            names.into_iter().filter(|name| running.get(*name) != self.settings.get(*name));
        let mut keys: BTreeSet<String> = changed.map(|name| policy_key(name)).collect();
        let same_file = |a: &Path, b: &Path| fs::canonicalize(a).ok() == fs::canonicalize(b).ok();
        let programs = (self.installation.program("postgres"), server.bin_dir.join("postgres"));
        let others = [
            ("engine.data_dir", same_file(&self.data_dir, &server.data_dir)),
            ("engine.bin_dir", same_file(&programs.0, &programs.1)),
            ("engine.user", self.account.uid == server.owner.uid),
        ];
        keys.extend(others.into_iter().filter(|(_, same)| !same).map(|(key, _)| key.into()));
        keys.into_iter().collect()
    }

    fn arguments(&self) -> Vec<OsString> {
        let settings = self.settings.iter().flat_map(|(name, value)| argument(name, value));
        ["-D".into(), (&self.data_dir).into()].into_iter().chain(settings).collect()
    }

    /// Made under another name first, so that a crash never leaves half a cluster.
    fn create_cluster(&self) -> Result<()> {
        // A name that nobody else uses, so that nothing of theirs is in the way.
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        let draft = self.data_dir.with_extension(format!("initdb-{}", now.as_nanos()));
        self.account.create_dir(&draft, 0o700)?;
        selinux::label(&draft, Label::Data);
        // An initdb that fails empties the directory itself.
        self.initdb(&draft, &[]).inspect_err(|_| drop(fs::remove_dir(&draft)))?;
        Ok(fs::rename(&draft, &self.data_dir).at(&self.data_dir)?)
    }

    fn initdb(&self, dir: &Path, options: &[&str]) -> Result<()> {
        let mut initdb = self.account.command(self.installation.program("initdb"));
        initdb.args(["--auth-local=peer", "--auth-host=reject", "--encoding=UTF8", "--locale=C"]);
        output_of(initdb.args(options).arg("--pgdata").arg(dir)).map(drop)
    }
}

/// Whether numasteer started this server, as opposed to another manager or a person. One in a
/// container has a numasteer of its own, if any.
pub fn is_ours(server: &Postmaster) -> bool {
    launch_settings(server).is_some_and(|settings| settings.contains_key(MARK))
        && container::names(server.pid).is_ok_and(|names| !names.is_nested)
        && container::shares_our_root(server.pid)
}

/// Whether a server that is gone ended with a clean shutdown, as opposed to dying.
pub fn was_shut_down(server: &Postmaster) -> bool {
    let control = control_data(server, &server.data_dir);
    control.get("Database cluster state").is_some_and(|state| state.starts_with("shut down"))
}

/// What the `pg_controldata` of `server` says of a directory; nothing if it fails.
pub fn control_data(server: &Postmaster, data_dir: &Path) -> BTreeMap<String, String> {
    let mut control = server.owner.command(server.bin_dir.join("pg_controldata"));
    let report = output_of(control.env("LC_ALL", "C").arg("-D").arg(data_dir)).unwrap_or_default();
    let fields = report.lines().filter_map(|line| line.split_once(':'));
    fields.map(|(label, value)| (label.into(), value.trim().into())).collect()
}

fn launch_settings(server: &Postmaster) -> Option<BTreeMap<String, String>> {
    let arguments = process::arguments(server.pid).ok()?;
    let assignments = arguments.windows(2).filter(|pair| pair[0] == "-c");
    let settings = assignments.filter_map(|pair| pair[1].split_once('='));
    Some(settings.map(|(name, value)| (name.into(), value.into())).collect())
}

fn policy_key(setting: &str) -> String {
    match setting {
        "port" => "engine.port".into(),
        "unix_socket_directories" => "engine.socket_dir".into(),
        "huge_pages" | "huge_page_size" => "host.hugepages".into(),
        name => format!("engine.settings.{name}"),
    }
}
