//! A server's processes, by the pids that it knows them by.

use std::collections::{BTreeMap, BTreeSet};

use numasteer_linux::Result;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::Pid;
use numasteer_model::classes::Member;
use numasteer_postgres::title::{self, Kind};

pub struct Family {
    postmaster: Pid,
    in_namespace: bool,
    pub members: BTreeMap<Pid, Member>,
    /// Each as this host knows it.
    pub processes: BTreeMap<Pid, Process>,
    /// Set when a process has ended, for whoever keeps something about it to clear.
    pub has_shrunk: bool,
    /// From this host's pid to the server's.
    own_pids: BTreeMap<Pid, Pid>,
    /// Those too young to have said what they are.
    untitled: BTreeSet<Pid>,
    /// The kernel's list as it last was.
    children: Vec<Pid>,
}

impl Family {
    pub fn new(postmaster: Pid) -> Self {
        let in_namespace = process::own_pid(postmaster).is_ok_and(|own| own != postmaster);
        Self {
            postmaster,
            in_namespace,
            members: BTreeMap::new(),
            processes: BTreeMap::new(),
            has_shrunk: false,
            own_pids: BTreeMap::new(),
            untitled: BTreeSet::new(),
            children: Vec::new(),
        }
    }

    /// By this host's pid.
    pub fn has(&self, pid: Pid) -> bool {
        self.own_pids.contains_key(&pid)
    }

    /// Returns the parallel workers that have turned up.
    pub fn refresh(&mut self) -> Result<Vec<Pid>> {
        let mut children = process::children(self.postmaster)?;
        children.sort_unstable();
        if children != self.children || children.len() != self.own_pids.len() {
            self.own_pids.retain(|pid, own| {
                // The list can skip a child while another exits.
                let stays = children.binary_search(pid).is_ok() || self.processes[own].is_alive();
                if !stays {
                    self.members.remove(own);
                    self.processes.remove(own);
                    self.has_shrunk = true;
                }
                stays
            });
            for &pid in &children {
                let _ended_meanwhile = self.meet(pid);
            }
            self.children = children;
        }
        let mut workers = Vec::new();
        self.untitled.retain(|own| {
            let Some((process, member)) = self.processes.get(own).zip(self.members.get_mut(own))
            else {
                return false;
            };
            let kind = title::kind_of(&process::title(process.pid).unwrap_or_default());
            if let Some(Kind::ParallelWorker { leader }) = kind {
                member.activity.leader = Some(leader);
                workers.push(*own);
            }
            kind.is_none() && member.activity.backend.is_none() && !member.activity.is_vital
        });
        Ok(workers)
    }

    fn meet(&mut self, pid: Pid) -> Result<()> {
        if !self.has(pid) {
            let own = if self.in_namespace { process::own_pid(pid)? } else { pid };
            let stat = process::stat(pid)?;
            if stat.parent == self.postmaster && !self.processes.contains_key(&own) {
                self.own_pids.insert(pid, own);
                self.processes.insert(own, stat.process);
                self.members.insert(own, Member::default());
                self.untitled.insert(own);
            }
        }
        Ok(())
    }
}
