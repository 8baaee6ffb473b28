//! Which backends serve a program that `pools.clients` names.

use std::collections::BTreeMap;

use numasteer_linux::steering::peers;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::Pid;
use numasteer_model::placement::Backend;

const LOOKS_A_TICK: usize = 64;
/// The kernel keeps this much of a program's name.
const NAME_BYTES: usize = 15;

#[derive(Default)]
pub struct Clients {
    /// For each backend that has been looked at, its local client and the name of its program.
    known: BTreeMap<Pid, Option<(Process, String)>>,
    pub failure: Option<String>,
}

impl Clients {
    /// `backends` is in pid order. Nothing is looked at unless some program is `named`.
    pub fn look(&mut self, backends: &[Backend], named: &[String]) -> BTreeMap<Pid, Pid> {
        if named.is_empty() {
            *self = Self::default();
            return BTreeMap::new();
        }
        self.known.retain(|pid, _| backends.binary_search_by_key(pid, |it| it.pid).is_ok());
        let is_new = |it: &&Backend| it.leader.is_none() && !self.known.contains_key(&it.pid);
        let new: Vec<Pid> =
            backends.iter().filter(is_new).take(LOOKS_A_TICK).map(|it| it.pid).collect();
        for backend in new {
            let client = peers::client_of(backend);
            if process::stat(backend).is_ok() {
                self.failure = client.as_ref().err().map(ToString::to_string);
            }
            let with_name = |pid| {
                Some((Process::find(pid).ok()?, process::read(pid, "comm").ok()?.trim_end().into()))
            };
            self.known.insert(backend, client.ok().flatten().and_then(with_name));
        }
        let is_named = |program: &str| {
            named.iter().any(|name| name.bytes().take(NAME_BYTES).eq(program.bytes()))
        };
        let clients = self.known.iter().filter_map(|(&backend, it)| Some((backend, it.as_ref()?)));
        // One that has handed its socket on and ended may have left its pid to a stranger.
        let mut alive = BTreeMap::new();
        let mut counts = |(client, name): &(Process, String)| {
            is_named(name) && *alive.entry(client.pid).or_insert_with(|| client.is_alive())
        };
        clients.filter(|(_, it)| counts(it)).map(|(backend, (it, _))| (backend, it.pid)).collect()
    }

    pub fn program_of(&self, client: Pid) -> Option<&str> {
        self.known.values().flatten().find(|(it, _)| it.pid == client).map(|(_, name)| &**name)
    }
}
