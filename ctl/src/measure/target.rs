//! Which server is measured.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail};
use numasteer_linux::steering::container::is_same_file;
use numasteer_model::ClusterName;
use numasteer_model::protocol::Request;
use numasteer_model::status::{EngineStatus, Status};
use numasteer_postgres::discover::{Postmaster, running_clusters};
use numasteer_postgres::lineup::Known;
use numasteer_postgres::sql::{self, Endpoint};
use postgres::Client;

use crate::CommonOptions;
use crate::failure::BadInput;
use crate::live::client;

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Server (by default the daemon's engine, or the only one running)")]
pub struct ServerArgs {
    /// The data directory of a running cluster
    #[arg(long, short = 'D', value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// The port of a running cluster
    #[arg(long, short, conflicts_with = "data_dir")]
    pub port: Option<u16>,
    /// The role to connect as [default: engine.sql_user, or the cluster's owner]
    #[arg(long, short = 'U')]
    pub role: Option<String>,
}

pub struct Target {
    pub server: Postmaster,
    pub endpoint: Endpoint,
    /// `None` if no daemon runs, or it manages another server.
    pub daemon: Option<Status>,
    /// For PostgreSQL's programs.
    host: Option<OsString>,
}

impl Target {
    /// For a command that only looks.
    pub fn to_watch(args: &ServerArgs, options: &CommonOptions) -> anyhow::Result<Self> {
        let mut args = args.clone();
        if options.cluster.is_some() && (args.data_dir.is_some() || args.port.is_some()) {
            bail!(BadInput("give only one of --cluster, --data-dir and --port".into()));
        }
        args.data_dir = data_dir_of_cluster(options)?.or(args.data_dir);
        let daemon = client::call_if_running(&options.socket, &Request::Status)?;
        let daemon = daemon.map(|status| about(status, &args)).transpose()?;
        Self::locate(&args, daemon, &options.state_dir)
    }

    /// For a benchmark.
    pub fn find(args: &ServerArgs, options: &CommonOptions) -> anyhow::Result<Self> {
        Self::to_watch(args, options)?.for_benchmarks(args)
    }

    pub fn beside(args: &ServerArgs, daemon: Option<Status>) -> anyhow::Result<Self> {
        let state_dir = daemon.as_ref().map(|status| status.state_dir.clone()).unwrap_or_default();
        Self::locate(args, daemon, &state_dir)?.for_benchmarks(args)
    }

    fn locate(args: &ServerArgs, daemon: Option<Status>, state_dir: &Path) -> anyhow::Result<Self> {
        let engine = daemon.as_ref().map(|status| &status.first().engine);
        let engine_dir = engine.and_then(|engine| engine.data_dir.as_ref());
        let server = match args.data_dir.as_ref().or(engine_dir.filter(|_| args.port.is_none())) {
            Some(dir) => Postmaster::of(&std::path::absolute(dir)?)?
                .with_context(|| format!("no server runs in {}", dir.display()))?,
            None => only_cluster(args.port)?,
        };
        let is_another =
            engine.is_some_and(|engine| engine.pid.is_some_and(|pid| pid != server.pid));
        let role =
            args.role.clone().or_else(|| sql::policy_role(&server, daemon.as_ref(), state_dir));
        let endpoint = server.endpoint().with_role(role.as_deref());
        Ok(Self { server, endpoint, daemon: daemon.filter(|_| !is_another), host: None })
    }

    /// A benchmark creates a database, so an `engine.sql_user` that only watches gives way to the owner.
    fn for_benchmarks(mut self, args: &ServerArgs) -> anyhow::Result<Self> {
        if self.server.bin_dir.as_os_str().is_empty() {
            bail!(BadInput(
                "this server is in a container, whose pgbench is not ours to run".into()
            ));
        }
        let owner = self.server.endpoint();
        if args.role.is_none() && self.endpoint != owner {
            let is_super = "SELECT current_setting('is_superuser')::bool";
            let is_super: bool = self.session()?.query_one(is_super, &[])?.try_get(0)?;
            if !is_super && owner.connect_briefly().is_ok() {
                self.endpoint = owner;
            }
        }
        let host = self.endpoint.host_for_programs().with_context(|| self.connecting())?;
        self.host = Some(host.context("pgbench cannot reach this server's socket from this host")?);
        Ok(self)
    }

    pub fn connecting(&self) -> String {
        format!("connecting to port {} as {:?}", self.endpoint.port, self.endpoint.role)
    }

    /// A session that may idle, and wait for a server under heavy load.
    pub fn session(&self) -> anyhow::Result<Client> {
        let mut session = self.endpoint.connect_anywhere().with_context(|| self.connecting())?;
        sql::be_patient(&mut session, "10min")?;
        Ok(session)
    }

    /// A short session in which the settings that bear on speed are the server's, and not ours.
    pub fn settings_session(&self) -> anyhow::Result<Client> {
        self.endpoint.connect_to_read_settings().with_context(|| self.connecting())
    }

    /// One of PostgreSQL's programs, run as the server's owner and aimed at it.
    pub fn command(&self, program: &str) -> Command {
        let mut command = self.endpoint.account.command(self.server.bin_dir.join(program));
        command.env("LC_ALL", "C").envs(self.host.iter().map(|host| ("PGHOST", host)));
        command.env("PGPORT", self.endpoint.port.to_string()).env("PGUSER", &self.endpoint.role);
        command
    }

    /// The ports of the daemon's poolers, or why they cannot be used.
    pub fn pooler_ports(&self) -> Result<Vec<u16>, String> {
        let poolers = self.daemon.as_ref().map_or(&[][..], |status| &status.first().poolers);
        if poolers.is_empty() {
            return Err("no daemon runs poolers for this server (set pools.pooler)".into());
        }
        (poolers.iter())
            .map(|pooler| match (&pooler.pid, &pooler.reason) {
                (Some(_), _) => Ok(pooler.port),
                (None, reason) => Err(format!(
                    "the pooler of node {} is not running: {}",
                    pooler.node,
                    reason.as_deref().unwrap_or("it is starting")
                )),
            })
            .collect()
    }
}

/// The status with the cluster that `args` mean first.
fn about(mut status: Status, args: &ServerArgs) -> anyhow::Result<Status> {
    let clusters = &mut status.clusters;
    if clusters.len() > 1 && args.data_dir.is_none() && args.port.is_none() {
        let names: Vec<&str> = clusters.iter().map(|cluster| cluster.name.as_str()).collect();
        bail!(BadInput(format!(
            "there are several clusters; name one with --cluster: {}",
            names.join(", ")
        )));
    }
    let is_meant = |engine: &EngineStatus| match (&args.data_dir, &engine.data_dir) {
        (Some(meant), Some(its)) => is_same_file(meant, its),
        _ => args.port.is_some() && args.port == engine.port,
    };
    clusters.sort_by_key(|cluster| !is_meant(&cluster.engine));
    Ok(status)
}

/// Of the cluster that `--cluster` names. With no daemon, servers get the names that one would give.
pub(crate) fn data_dir_of_cluster(options: &CommonOptions) -> anyhow::Result<Option<PathBuf>> {
    let Some(name) = &options.cluster else { return Ok(None) };
    if let Some(status) = client::ask_if_running::<Status>(options, Request::Status)? {
        return status
            .first()
            .engine
            .data_dir
            .clone()
            .map(Some)
            .with_context(|| format!("the cluster {name} is not running"));
    }
    let known = Known::look(&options.state_dir);
    let running: Vec<&str> = known.listed().map(ClusterName::as_str).collect();
    let unknown =
        || BadInput(format!("no cluster called `{name}` runs; these do: {}", running.join(", ")));
    Ok(Some(known.data_dir_of(name).ok_or_else(unknown)?.into()))
}

fn only_cluster(port: Option<u16>) -> anyhow::Result<Postmaster> {
    let mut clusters = running_clusters();
    clusters.retain(|server| port.is_none_or(|port| server.port == port));
    if clusters.len() > 1 {
        let line = |server: &Postmaster| {
            format!("\n  {} (port {})", server.data_dir.display(), server.port)
        };
        let listed: String = clusters.iter().map(line).collect();
        bail!(BadInput(format!("several clusters are running; name one with --data-dir:{listed}")));
    }
    clusters
        .pop()
        .context("found no such running PostgreSQL; run as root or as the cluster's owner")
}
