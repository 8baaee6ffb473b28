//! A daemon in a directory of its own. It always runs with `--no-host`.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Output};

use nix::sys::signal::Signal;
use numasteer_linux::steering::process;
use numasteer_model::Pid;
use numasteer_postgres::discover::Postmaster;
use serde_json::Value;
use tempfile::TempDir;

use crate::{complaint, program, send, wait_until};

pub const PLAIN: &str = "version: 1\n";

/// A directory with a policy, and the daemon that runs there. Dropping it ends the daemon and
/// any server in the directory.
pub struct Site {
    dir: TempDir,
    daemon: Option<Child>,
}

impl Site {
    pub fn new(policy: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        // As root, the server runs as another user.
        fs::set_permissions(dir.path(), Permissions::from_mode(0o755)).unwrap();
        let site = Self { dir, daemon: None };
        site.write("policy.yaml", policy);
        site
    }

    pub fn running(policy: &str) -> Self {
        let mut site = Self::new(policy);
        site.start();
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Replaces a file as an editor does.
    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(".draft"), text).unwrap();
        fs::set_permissions(self.path(".draft"), Permissions::from_mode(0o644)).unwrap();
        fs::rename(self.path(".draft"), self.path(name)).unwrap();
    }

    pub fn daemon_command(&self) -> Command {
        let mut command = self.command("numasteerd");
        command.args(["--no-host", "--policy", "policy.yaml"]);
        command
    }

    pub fn ctl_command(&self) -> Command {
        self.command("numasteerctl")
    }

    fn command(&self, name: &str) -> Command {
        let mut command = Command::new(program(name));
        command.current_dir(self.dir.path()).args(["--state-dir", "state", "--socket", "socket"]);
        command
    }

    pub fn start(&mut self) {
        self.start_with(self.daemon_command());
    }

    pub fn start_with(&mut self, mut command: Command) {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        self.daemon = Some(command.stderr(log).spawn().unwrap());
        wait_until("the daemon answers", || self.try_ctl(&["status"]).status.success());
    }

    pub fn signal(&self, signal: Signal) {
        send(self.daemon.as_ref().unwrap().id().into(), signal);
    }

    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.daemon.take().unwrap().wait().unwrap()
    }

    /// The daemon's child that runs with `flag`.
    pub fn helper(&self, flag: &str) -> Option<Pid> {
        let daemon = Pid(self.status()["daemon_pid"].as_u64().unwrap() as u32);
        let is_it = |pid: &Pid| {
            process::stat(*pid).is_ok_and(|stat| stat.parent == daemon)
                && process::arguments(*pid).is_ok_and(|it| it.contains(&flag.into()))
        };
        process::all().unwrap().into_iter().find(is_it)
    }

    /// Kills the daemon, and leaves nobody to clean up after it.
    pub fn kill_with_watchdog(&mut self) {
        let watchdog = self.helper("--watchdog").unwrap();
        self.signal(Signal::SIGSTOP);
        send(watchdog.0.into(), Signal::SIGKILL);
        self.stop(Signal::SIGKILL);
    }

    pub fn try_ctl(&self, arguments: &[&str]) -> Output {
        self.ctl_command().args(arguments).output().unwrap()
    }

    #[track_caller]
    pub fn ctl(&self, arguments: &[&str]) -> String {
        let output = self.try_ctl(arguments);
        assert!(output.status.success(), "{arguments:?}: {}", complaint(&output));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.ctl(&[arguments, &["--json"]].concat())).unwrap()
    }

    pub fn status(&self) -> Value {
        self.json(&["status"])
    }

    #[track_caller]
    pub fn wait_for(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let mut status = Value::Null;
        wait_until(what, || {
            status = self.status();
            holds(&status)
        });
        status
    }

    #[track_caller]
    pub fn wait_for_strategy(&self, strategy: &str) -> Value {
        self.wait_for(strategy, |status| status["placement"]["strategy"] == strategy)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "{}{}",
                self.log(),
                String::from_utf8_lossy(&self.try_ctl(&["status"]).stdout)
            );
        }
        if self.daemon.is_some() {
            self.stop(Signal::SIGKILL);
        }
        // Poolers and standbys outlive a daemon.
        let _ = self.daemon_command().args(["--release", "--reset-segment"]).output();
        let named = fs::read_dir(self.path("state/clusters")).into_iter().flatten().flatten();
        let named = named.map(|entry| entry.path().join("cluster"));
        for data_dir in named.chain(["state/cluster", "theirs/data"].map(|it| self.path(it))) {
            if let Ok(Some(server)) = Postmaster::of(&data_dir) {
                send(server.pid.0.into(), Signal::SIGQUIT);
                send(server.pid.0.into(), Signal::SIGCONT);
                wait_until("the server has ended", || !server.process.is_alive());
            }
        }
    }
}
