use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use numasteer_linux::steering::process::Process;
use numasteer_model::Pid;
use numasteer_postgres::discover::Postmaster;
use numasteer_postgres::pooler::PoolerSet;
use postgres::Client;
use serde_json::Value;
use tempfile::TempDir;

pub const CTL: &str = env!("CARGO_BIN_EXE_numasteerctl");
pub const CLUSTER: &str = "state/cluster";
pub const LAUNCH: &str = "version: 1\nengine: {mode: launch, settings: {shared_buffers: 32MB}}\n";
pub const POOLER: &str = "pools: {pooler: {port: 6432}}\n";

/// A directory in which commands run. Dropping it ends whatever they started.
pub struct Site {
    dir: TempDir,
    daemon: Option<Child>,
}

impl Site {
    pub fn empty() -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::set_permissions(dir.path(), Permissions::from_mode(0o755)).unwrap();
        Self { dir, daemon: None }
    }

    /// A daemon, and the private cluster that it launched.
    pub fn running(policy: &str) -> Self {
        let mut site = Self::empty();
        site.write("policy.yaml", policy);
        site.start_daemon();
        site
    }

    pub fn start_daemon(&mut self) {
        let mut daemon = self.command(&Path::new(CTL).with_file_name("numasteerd"));
        daemon.args(["--no-host", "--policy", "policy.yaml", "--log-level", "error"]);
        self.daemon = Some(daemon.spawn().expect("numasteerd is built: test with --workspace"));
        self.wait_for("the engine runs", |status| status["engine"]["state"] == "running");
    }

    pub fn without_daemon() -> Self {
        let mut site = Self::running(LAUNCH);
        site.stop_daemon();
        site
    }

    pub fn stop_daemon(&mut self) {
        if let Some(mut daemon) = self.daemon.take() {
            signal(&daemon, Signal::SIGTERM);
            daemon.wait().unwrap();
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
        fs::set_permissions(self.path(name), Permissions::from_mode(0o644)).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.dir.path()).args(["--state-dir", "state", "--socket", "socket"]);
        command
    }

    pub fn spawn(&self, line: &str) -> Child {
        let mut ctl = self.command(Path::new(CTL));
        ctl.args(line.split(' ')).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// Standard output, and then standard error.
    #[track_caller]
    pub fn expect(&self, code: i32, line: &str) -> (String, String) {
        ended(code, self.spawn(line).wait_with_output().unwrap())
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.expect(0, &format!("{line} --json")).0).unwrap()
    }

    #[track_caller]
    pub fn wait_for(&self, what: &str, holds: impl Fn(&Value) -> bool) {
        wait_until(what, || {
            let output = self.spawn("status --json").wait_with_output().unwrap();
            serde_json::from_slice(&output.stdout).is_ok_and(|status| holds(&status))
        });
    }

    pub fn session(&self) -> Client {
        let server = Postmaster::of(&self.path(CLUSTER)).unwrap().unwrap();
        let mut session = server.endpoint().connect_anywhere().unwrap();
        let patient =
            "SET statement_timeout = 0; SET lock_timeout = 0; SET idle_session_timeout = 0";
        session.batch_execute(patient).unwrap();
        session
    }

    pub fn count(&self, rows: &str) -> u64 {
        self.session().execute(&format!("SELECT FROM {rows}"), &[]).unwrap()
    }

    pub fn scratch_databases(&self) -> u64 {
        self.count("pg_database WHERE datname LIKE 'numasteer%'")
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.stop_daemon();
        for state in ["state", "state/compare"].map(|dir| self.path(dir)) {
            let _ = PoolerSet::adopt(&state).remove();
            if let Ok(Some(server)) = Postmaster::of(&state.join("cluster")) {
                let _ = server.process.signal(Signal::SIGQUIT);
                wait_until("the server has ended", || !server.process.is_alive());
            }
        }
    }
}

pub fn signal(child: &Child, signal: Signal) {
    Process::find(Pid(child.id())).unwrap().signal(signal).unwrap();
}

#[track_caller]
pub fn ended(code: i32, output: Output) -> (String, String) {
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(code), "{out}{err}");
    (out, err)
}

#[track_caller]
pub fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in:\n{text}");
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < deadline, "waited in vain until: {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}
