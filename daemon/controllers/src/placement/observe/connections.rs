//! Where the packets of busy backends arrive, a bounded number of them each tick.

use std::collections::BTreeMap;
use std::time::Instant;

use numasteer_linux::steering::peers::{self, Socket};
use numasteer_linux::steering::process;
use numasteer_model::Pid;
use numasteer_model::placement::{Backend, Connection};

use super::host::Machine;

const LOOKS_A_TICK: usize = 128;

#[derive(Default)]
pub struct Connections {
    /// `None` for a backend whose client is on this host, or whose socket is closed to us.
    known: BTreeMap<Pid, Option<Known>>,
    pub failure: Option<String>,
}

struct Known {
    socket: Socket,
    packets: u32,
    looked_at: Instant,
}

impl Connections {
    /// `backends` is in pid order. Those that were looked at longest ago come first.
    pub fn look(&mut self, backends: &[Backend], now: Instant) -> BTreeMap<Pid, Connection> {
        self.known.retain(|pid, _| backends.binary_search_by_key(pid, |it| it.pid).is_ok());
        let busy = backends.iter().filter(|it| it.leader.is_none() && it.load.running > 0.0);
        let looked_at = |backend: &Backend| match self.known.get(&backend.pid) {
            Some(known) => Some((Some(known.as_ref()?.looked_at), backend.pid)),
            None => Some((None, backend.pid)),
        };
        let mut due: Vec<_> = busy.filter_map(looked_at).collect();
        due.sort_unstable();
        let due = due.into_iter().take(LOOKS_A_TICK);
        due.filter_map(|(_, pid)| Some((pid, self.look_at(pid, now)?))).collect()
    }

    fn look_at(&mut self, pid: Pid, now: Instant) -> Option<Connection> {
        let earlier = self.known.insert(pid, None).flatten();
        let socket = match &earlier {
            Some(known) => Ok(Some(known.socket)),
            None => peers::sockets(pid).map(|mut sockets| sockets.next()),
        };
        let found = socket.and_then(|socket| match socket {
            Some(socket) => Ok(socket.arrival()?.map(|arrival| (socket, arrival))),
            None => Ok(None),
        });
        let runs_on = process::stat(pid).ok().filter(|stat| !stat.zombie)?.last_cpu;
        self.failure = found.as_ref().err().map(ToString::to_string);
        let (socket, arrival) = found.ok()??;
        self.known.insert(pid, Some(Known { socket, packets: arrival.packets, looked_at: now }));
        let packets = earlier.map_or(0.0, |it| {
            let seconds = (now - it.looked_at).as_secs_f64().max(0.1);
            f64::from(arrival.packets.wrapping_sub(it.packets)) / seconds
        });
        Some(Connection { arrives_on: arrival.cpu, runs_on, packets })
    }
}

/// Of the poolers' first few connections that are in use from other hosts, the share whose packets
/// arrive on another node.
pub fn poolers_away(poolers: &[Pid], machine: &Machine) -> Option<f64> {
    let mut away: Vec<bool> = Vec::new();
    for &pooler in poolers {
        let (Ok(stat), Ok(sockets)) = (process::stat(pooler), peers::sockets(pooler)) else {
            continue;
        };
        let in_use = sockets.filter_map(|it| it.arrival().ok()?).filter(|it| it.is_recent);
        away.extend(in_use.map(|it| machine.node_of(it.cpu) != machine.node_of(stat.last_cpu)));
    }
    (!away.is_empty()).then(|| away.iter().filter(|it| **it).count() as f64 / away.len() as f64)
}
