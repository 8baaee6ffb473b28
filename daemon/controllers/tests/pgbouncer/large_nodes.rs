//! Several processes on one node's port.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use nix::sys::signal::Signal;
use numasteer_controllers::poolers::pgbouncer::PoolerSet;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::Pid;
use numasteer_testkit::wait_until;
use socket2::{Domain, Socket, Type};

use crate::keeping::{assert_cancel_arrives, backend};
use crate::site::Site;

const HBA: &str = "local all all peer\nhost all all 127.0.0.0/8 trust\n";
const APP: &str = "CREATE ROLE app LOGIN";

fn site_with_one_node() -> Site {
    let mut site = Site::new(HBA, &[APP]);
    site.orders.nodes.truncate(1);
    site
}

fn grow_to_64_cores(site: &mut Site) {
    site.orders.nodes[0].cores = 64;
}

fn processes(site: &Site) -> Vec<Pid> {
    let is_ours = |pid: &Pid| {
        let arguments = process::arguments(*pid).unwrap_or_default();
        arguments.last().is_some_and(|file| file.starts_with(site.state_dir().to_str().unwrap()))
    };
    process::eldest_named(&["pgbouncer"]).into_iter().filter(is_ours).collect()
}

/// psql cannot choose its own address, so this is a client on "another host".
struct RemoteClient {
    stream: TcpStream,
    cancel_key: Vec<u8>,
}

impl RemoteClient {
    fn dial(from: SocketAddr, port: u16, packet: &[u8]) -> TcpStream {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::new(from.ip(), 0).into()).unwrap();
        socket.connect(&SocketAddr::from(([127, 0, 0, 1], port)).into()).unwrap();
        (&socket).write_all(&with_length(packet)).unwrap();
        socket.into()
    }

    fn log_in(host: u8, port: u16) -> Self {
        let startup = b"\0\x03\0\0user\0app\0database\0postgres\0\0";
        let stream = Self::dial(([127, 0, 0, host], 0).into(), port, startup);
        let mut client = Self { stream, cancel_key: vec![] };
        client.cancel_key = client.read_until(b'K');
        client
    }

    fn read_until(&mut self, wanted: u8) -> Vec<u8> {
        loop {
            let mut head = [0; 5];
            self.stream.read_exact(&mut head).unwrap();
            let [kind, length @ ..] = head;
            let mut body = vec![0; u32::from_be_bytes(length) as usize - 4];
            self.stream.read_exact(&mut body).unwrap();
            if kind == wanted {
                return body;
            }
            assert!(!b"EC".contains(&kind), "{}", String::from_utf8_lossy(&body));
        }
    }

    fn cancel(&self, port: u16) {
        let request = [&80_877_102_u32.to_be_bytes()[..], &self.cancel_key].concat();
        let mut stream = Self::dial(self.stream.local_addr().unwrap(), port, &request);
        stream.read_to_end(&mut Vec::new()).unwrap();
    }
}

fn with_length(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

/// Cancels a query from each of eight hosts, and gives the backends that ran them.
fn cancel_from_many_hosts(site: &Site) -> BTreeSet<i32> {
    let sleeper = || {
        let query = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
        let row = site.engine.connect_anywhere().unwrap().query_opt(query, &[]).unwrap();
        row.map(|row| row.get(0))
    };
    let from_host = |host| {
        let mut client = RemoteClient::log_in(host, site.pooler_port());
        client
            .stream
            .write_all(&[b"Q", &with_length(b"SELECT pg_sleep(30)\0")[..]].concat())
            .unwrap();
        wait_until("the query runs", || sleeper().is_some());
        let pid = sleeper().unwrap();
        client.cancel(site.pooler_port());
        assert!(String::from_utf8_lossy(&client.read_until(b'E')).contains("due to user request"));
        // PgBouncer closes a backend whose client leaves before it is ready again.
        client.read_until(b'Z');
        pid
    };
    (1..=8).map(from_host).collect()
}

#[test]
fn a_node_of_64_cores_has_four_processes_and_cancels_reach_the_right_one() {
    let mut site = site_with_one_node();
    grow_to_64_cores(&mut site);
    site.start_poolers();
    let first = processes(&site);
    assert_eq!(first.len(), 4);
    // One query at a time takes one backend in each process that has clients.
    let backends = cancel_from_many_hosts(&site);
    assert!(backends.len() >= 4, "{backends:?}");
    site.tend_until("all their backends are known", |site| {
        backends.iter().all(|&pid| site.node_of(Pid(pid as u32)).is_some())
    });
    assert_cancel_arrives(&site, site.pooler_port());

    Process::find(first[1]).unwrap().signal(Signal::SIGKILL).unwrap();
    wait_until("it has died", || processes(&site).len() == 3);
    site.poolers = PoolerSet::adopt(&site.state_dir());
    site.start_poolers();
    let second = processes(&site);
    assert_eq!((second.len(), second.iter().filter(|pid| first.contains(pid)).count()), (4, 3));
    cancel_from_many_hosts(&site);

    PoolerSet::adopt(&site.state_dir()).remove().unwrap();
    assert_eq!(processes(&site), []);
}

#[test]
fn a_single_process_keeps_its_clients_and_is_joined_by_others_only_when_it_next_starts() {
    let mut site = site_with_one_node();
    let pids = site.start_poolers();
    let mut client = site.login(site.pooler_port(), "app", "").unwrap();
    grow_to_64_cores(&mut site);
    site.poolers = PoolerSet::adopt(&site.state_dir());
    site.start_poolers();
    assert_eq!(processes(&site), pids);
    backend(&mut client);

    Process::find(pids[0]).unwrap().signal(Signal::SIGKILL).unwrap();
    site.tend_until("there are four", |site| processes(site).len() == 4);
}
