//! A pid namespace for commands that must see little.

use std::process::{Child, Command, Stdio};

use nix::sys::signal::Signal;
use numasteer_linux::steering::process;
use numasteer_model::Pid;
use serde_json::Value;

use crate::{run, send, wait_until};

/// A pid namespace in which commands see only each other. They all end with it.
pub struct Enclosure {
    unshare: Child,
    init: Pid,
}

impl Enclosure {
    pub fn start() -> Self {
        // A shell that waits also reaps the orphans that it is given.
        let init = ["sh", "-c", "sleep infinity & wait"];
        let mut command = Command::new("unshare");
        command.stderr(Stdio::null());
        let unshare =
            command.args(["-pf", "--mount-proc", "--kill-child"]).args(init).spawn().unwrap();
        let first_child = |pid| process::children(pid).ok()?.first().copied();
        let parent = Pid(unshare.id());
        wait_until("the namespace is ready", || {
            first_child(parent).and_then(first_child).is_some()
        });
        Self { unshare, init: first_child(parent).unwrap() }
    }

    pub fn enter(&self) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.args(["-p", "-m", "-t", &self.init.to_string()]);
        nsenter
    }

    pub fn around(&self, command: &Command) -> Command {
        let mut nsenter = self.enter();
        nsenter.args(["env", "-C"]).arg(command.get_current_dir().unwrap());
        nsenter.arg(command.get_program()).args(command.get_args());
        nsenter
    }

    /// Signals one of its processes, by the pid that it has inside.
    pub fn kill(&self, signal: &str, pid: &Value) {
        run(self.enter().args(["sh", "-c", &format!("kill -{signal} {pid}")]));
    }
}

impl Drop for Enclosure {
    fn drop(&mut self) {
        send(self.init.0.into(), Signal::SIGKILL);
        self.unshare.wait().unwrap();
    }
}
