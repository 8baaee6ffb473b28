//! A server's processes, each with its class.

use std::collections::BTreeMap;
use std::time::SystemTime;

use numasteer_linux::steering::process::{self, Process};
use numasteer_model::activity::{Session, State};
use numasteer_model::classes::{Catalog, Class, Member, Members, classify};
use numasteer_model::{NodeId, Pid};

pub struct Family {
    postmaster: Pid,
    pub members: Members,
    pub processes: BTreeMap<Pid, Process>,
    /// Set when a process has ended, for whoever keeps something about it to clear.
    pub has_shrunk: bool,
}

impl Family {
    pub fn new(postmaster: Pid) -> Self {
        Self { postmaster, members: Members::new(), processes: BTreeMap::new(), has_shrunk: false }
    }

    pub fn remove(&mut self, pid: Pid) {
        self.members.remove(&pid);
        self.has_shrunk |= self.processes.remove(&pid).is_some();
    }

    pub fn take_in(&mut self, session: Session) {
        let pid = session.pid;
        if let Some(member) = self.members.get_mut(&pid) {
            member.session = session;
        } else if let Ok(stat) = process::stat(pid)
            && stat.parent == self.postmaster
        {
            self.processes.insert(pid, stat.process);
            self.members.insert(pid, Member { session, class: None });
        }
    }

    pub fn classify(
        &mut self,
        pids: &[Pid],
        classes: &[Class],
        catalog: Option<&Catalog>,
        pooled: &BTreeMap<Pid, NodeId>,
    ) {
        let now = SystemTime::now();
        for pid in pids {
            let Some(Member { session, class }) = self.members.get_mut(pid) else { continue };
            // A pooler's backend serves another client next, so it has no application meanwhile.
            if session.state == State::Idle && pooled.contains_key(pid) {
                session.identity.application = None;
            }
            *class = classify(classes, session, catalog, now);
        }
    }
}
