//! From a server's own pids to the host's.

use std::collections::BTreeMap;

use numasteer_linux::steering::process;
use numasteer_model::Pid;

pub struct HostPids {
    postmaster: Pid,
    /// For a server in a pid namespace: the host's pid of each of its own.
    nested: Option<BTreeMap<Pid, Pid>>,
}

impl HostPids {
    pub fn new(postmaster: Pid) -> Self {
        let is_nested = process::own_pid(postmaster).is_ok_and(|own| own != postmaster);
        Self { postmaster, nested: is_nested.then(BTreeMap::new) }
    }

    /// Call this before [`Self::of`], whenever processes have come.
    pub fn refresh(&mut self) {
        let Some(nested) = &mut self.nested else { return };
        let own_pids: BTreeMap<Pid, Pid> = nested.iter().map(|(own, host)| (*host, *own)).collect();
        let own_pid = |host| own_pids.get(&host).copied().or_else(|| process::own_pid(host).ok());
        let children = process::children(self.postmaster).unwrap_or_default().into_iter();
        *nested = children.filter_map(|host| Some((own_pid(host)?, host))).collect();
    }

    /// The server's user can write any pid into the segment, so only a child of the postmaster counts.
    pub fn of(&self, own: Pid) -> Option<Pid> {
        let host = self.nested.as_ref().map_or(Some(own), |nested| nested.get(&own).copied())?;
        process::stat(host).is_ok_and(|stat| stat.parent == self.postmaster).then_some(host)
    }

    pub fn forget(&mut self, own: Pid) {
        if let Some(nested) = &mut self.nested {
            nested.remove(&own);
        }
    }
}
