//! A filled scratch database, and pgbench runs against it.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, bail};
use nix::fcntl::OFlag;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use numasteer_model::analysis::runs::percentile;
use numasteer_model::analysis::sweep::Run;
use tempfile::TempDir;

use super::interrupt::{Interrupt, Supervised};
use super::load::{Load, Script};
use super::pgbench;
use super::scratch::Scratch;
use super::target::Target;

/// Enough for a steady 99th percentile, and too few to slow pgbench down.
const LOGGED_TRANSACTIONS: f64 = 50_000.0;
/// How long past its time a run may go before it counts as stuck.
const OVERRUN: Duration = Duration::from_secs(300);
/// pgbench polls all of a thread's sockets each time that one is ready, on the server's own CPUs.
const CLIENTS_A_THREAD: u32 = 16;
const POOLER_PATIENCE: Duration = Duration::from_secs(30);

pub struct BenchDatabase<'a> {
    target: &'a Target,
    load: &'a Load,
    interrupt: &'a Interrupt,
    /// Holds the scripts, and a directory that pgbench may write its logs to.
    files: TempDir,
    scratch: Scratch<'a>,
}

pub struct Spec<'a> {
    /// The clients are shared out among these.
    pub ports: &'a [u16],
    pub clients: u32,
    pub duration: Duration,
    /// Decides what share of the transactions is timed; with `None`, none is.
    pub expected_tps: Option<f64>,
    /// `PGOPTIONS`; a pooler refuses any.
    pub session_options: Option<String>,
}

impl<'a> BenchDatabase<'a> {
    pub fn prepare(
        target: &'a Target,
        load: &'a Load,
        interrupt: &'a Interrupt,
    ) -> anyhow::Result<Self> {
        // pgbench needs a descriptor for each client.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let files = tempfile::Builder::new().prefix("numasteer-bench").tempdir()?;
        fs::set_permissions(files.path(), fs::Permissions::from_mode(0o711))?;
        let bench = Self { target, load, interrupt, files, scratch: Scratch::create(target)? };
        target.endpoint.account.create_dir(&bench.logs(), 0o700)?;
        if let Script::Text(text) = &load.script {
            bench.share("script.sql", text)?;
        }

        let mut fill = bench.command("pgbench");
        fill.args(["--initialize", "--quiet", &format!("--scale={}", load.workload.scale)]);
        bench
            .finish(&mut [fill], Duration::MAX, || Ok(()))
            .context("filling the scratch database")?;
        if let Some(sql) = &load.init {
            let mut psql = bench.command("psql");
            psql.args(["-Xq", "--set=ON_ERROR_STOP=1", "--file"])
                .arg(bench.share("init.sql", sql)?);
            bench.finish(&mut [psql], Duration::MAX, || Ok(())).context("running --init")?;
        }
        Ok(bench)
    }

    pub fn database(&self) -> &str {
        &self.scratch.name
    }

    /// A pooler learns of a new database within seconds.
    pub fn wait_for_poolers(&self, ports: &[u16]) -> anyhow::Result<()> {
        for port in ports {
            let mut refusal = String::new();
            let answered = self.interrupt.wait_for(POOLER_PATIENCE, || {
                let mut psql = self.command("psql");
                psql.env("PGPORT", port.to_string()).args(["-Xqw", "--command=SELECT"]);
                let tried = self.finish(&mut [psql], POOLER_PATIENCE, || Ok(()));
                Ok(tried.map_err(|error| refusal = error.to_string()).ok())
            })?;
            answered.with_context(|| format!("the pooler on port {port} refuses us: {refusal}"))?;
        }
        Ok(())
    }

    /// `meanwhile` is called many times a second while the clients run.
    pub fn run(
        &self,
        spec: &Spec,
        meanwhile: impl FnMut() -> anyhow::Result<()>,
    ) -> anyhow::Result<Run> {
        let ports = &spec.ports[..spec.ports.len().min(spec.clients as usize)];
        let count = ports.len() as u32;
        let mut commands: Vec<Command> = (ports.iter().zip(0..))
            .map(|(&port, index)| self.pgbench(spec, port, (spec.clients + index) / count, count))
            .collect();
        let outputs = self.finish(&mut commands, spec.duration + OVERRUN, meanwhile)?;
        let mut run =
            Run { tps: 0.0, p99_ms: percentile(&self.take_latencies()?, 0.99), failed: 0 };
        for output in outputs {
            let summary = pgbench::summary(&output)?;
            run.tps += summary.tps;
            run.failed += summary.failed;
        }
        Ok(run)
    }

    fn pgbench(&self, spec: &Spec, port: u16, clients: u32, processes: u32) -> Command {
        let cpus = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
        let mut command = self.command("pgbench");
        command.env("PGPORT", port.to_string());
        command.envs(spec.session_options.iter().map(|options| ("PGOPTIONS", options)));
        command.args([
            format!("--client={clients}"),
            format!(
                "--jobs={}",
                (cpus / processes).max(clients / CLIENTS_A_THREAD).clamp(1, clients)
            ),
            format!("--time={}", spec.duration.as_secs()),
            format!("--protocol={}", self.load.workload.protocol),
            format!("--scale={}", self.load.workload.scale),
            // Its vacuum would delay one process's start against the others'.
            "--no-vacuum".into(),
        ]);
        match &self.load.script {
            Script::Builtin(name) => command.arg(format!("--builtin={name}")),
            Script::Text(_) => command.current_dir(self.files.path()).arg("--file=script.sql"),
        };
        if let Some(tps) = spec.expected_tps {
            let share =
                (LOGGED_TRANSACTIONS / (tps * spec.duration.as_secs_f64())).clamp(1e-6, 1.0);
            command.args(["--log", &format!("--sampling-rate={share:.6}"), "--log-prefix"]);
            command.arg(self.logs().join("log"));
        }
        command
    }

    /// Clears away the dead rows of earlier runs, so that each starts from the same state.
    pub fn vacuum(&self) -> anyhow::Result<()> {
        if self.load.workload.script.is_none() {
            let mut psql = self.command("psql");
            psql.args(["-Xq", "-c", "VACUUM pgbench_branches, pgbench_tellers"]);
            psql.args(["-c", "TRUNCATE pgbench_history"]);
            self.finish(&mut [psql], OVERRUN, || Ok(()))?;
        }
        Ok(())
    }

    fn command(&self, program: &str) -> Command {
        let mut command = self.target.command(program);
        command.env("PGDATABASE", self.database());
        command
    }

    /// Runs the commands side by side, and gives what each printed.
    fn finish(
        &self,
        commands: &mut [Command],
        patience: Duration,
        mut meanwhile: impl FnMut() -> anyhow::Result<()>,
    ) -> anyhow::Result<Vec<String>> {
        let mut running = Vec::new();
        for command in commands {
            let output = tempfile::tempfile()?;
            command.stdout(output.try_clone()?).stderr(output.try_clone()?);
            running.push((Supervised::spawn(command)?, output));
        }
        let mut outputs = Vec::new();
        for (child, output) in &mut running {
            let ended = self.interrupt.wait_for(patience, || {
                meanwhile()?;
                Ok(child.0.try_wait()?)
            })?;
            let status = ended.with_context(|| format!("no end after {} s", patience.as_secs()))?;
            let mut bytes = Vec::new();
            output.rewind()?;
            output.read_to_end(&mut bytes)?;
            let text = String::from_utf8_lossy(&bytes).into_owned();
            if !status.success() {
                bail!("{} ({status})", pgbench::complaint(&text));
            }
            outputs.push(text);
        }
        Ok(outputs)
    }

    fn logs(&self) -> PathBuf {
        self.files.path().join("logs")
    }

    /// Writes a file that the server's owner can read, and nobody else.
    fn share(&self, name: &str, text: &str) -> anyhow::Result<PathBuf> {
        let path = self.files.path().join(name);
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        std::io::Write::write_all(&mut file, text.as_bytes())?;
        std::os::unix::fs::fchown(&file, Some(self.target.endpoint.account.uid.as_raw()), None)?;
        Ok(path)
    }

    /// Reads and removes the logs, with no more rights than their owner has.
    fn take_latencies(&self) -> anyhow::Result<Vec<f64>> {
        let take = |dir: &Path| {
            let mut latencies = Vec::new();
            for entry in fs::read_dir(dir)? {
                let (path, flags) = (entry?.path(), OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK);
                let log = File::options().read(true).custom_flags(flags.bits()).open(&path)?;
                latencies.extend(pgbench::latencies_ms(&std::io::read_to_string(log)?));
                fs::remove_file(path)?;
            }
            std::io::Result::Ok(latencies)
        };
        let logs = self.logs();
        self.target.endpoint.account.acting(|| take(&logs))?.context("reading pgbench's log")
    }
}
