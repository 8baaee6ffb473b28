//! Gathers the evidence that `doctor`, `forecast` and `tune` judge by. It changes nothing.

mod server;

use std::path::Path;

use anyhow::{Context, Result, bail};
use numasteer_controllers::host::evidence;
use numasteer_controllers::poolers::pgbouncer::{Orders, keeper};
use numasteer_linux::steering::{affinity, features};
use numasteer_linux::tuning::Root;
use numasteer_linux::tuning::policy_files::Loader;
use numasteer_model::classes::{Weight, crowding};
use numasteer_model::doctor::{Review, ServerEvidence, SmallPages, Steered, Unavailable};
use numasteer_model::huge_pages::HugePagesStatus;
use numasteer_model::policy::EngineMode;
use numasteer_model::protocol::Request;
use numasteer_model::status::Status;
use numasteer_postgres::discover::{self, Postmaster};
use numasteer_postgres::sql::policy_role;
use numasteer_postgres::{activity, lineup};

use crate::Options;
use crate::live::client;

pub const INSTALLED_POLICY: &str = "/etc/numasteer/policy.yaml";

pub struct Examined {
    pub review: Review,
    /// Those that answered.
    pub servers: Vec<(Postmaster, ServerEvidence)>,
}

/// The host, and the server in `data_dir` or else every one.
pub fn examine(options: &Options, root: &Root, data_dir: Option<&Path>) -> Result<Examined> {
    let host = evidence::gather(root)?;
    let running = match data_dir {
        Some(dir) => match Postmaster::of(&std::path::absolute(dir)?)? {
            Some(server) => vec![server],
            None => bail!("no server runs in {}", dir.display()),
        },
        None if root.is_live() => discover::running_clusters(),
        None => Vec::new(),
    };
    let daemon = if running.is_empty() { None } else { daemon_status(options) };
    let mut gaps = Vec::new();
    let mut unreached = Vec::new();
    let mut missing =
        |subject, reason| unreached.push(Unavailable { check: "postgresql", subject, reason });
    if running.is_empty() {
        let reason = match root.is_live() {
            true => "no server runs that this user can see",
            false => "the host is a capture",
        };
        missing("host".into(), reason.into());
    }
    let mut studies = Vec::new();
    for server in running {
        let role = policy_role(&server, daemon.as_ref(), &options.state_dir);
        let endpoint = server.endpoint().with_role(role.as_deref());
        match server::examine(&server, &endpoint, &mut gaps) {
            Ok(evidence) => {
                let evidence = ServerEvidence {
                    pooler_port: pooler_port(daemon.as_ref(), &server, &options.state_dir),
                    steered: steered(daemon.as_ref(), &server),
                    has_classes: has_classes(daemon.as_ref()),
                    ..evidence
                };
                let (studied, postmaster) = (endpoint.clone(), server.pid);
                let study = std::thread::spawn(move || activity::study(studied, postmaster));
                studies.push((server, evidence, endpoint, study));
            }
            Err(error) => missing(server.data_dir.display().to_string(), format!("{error:#}")),
        }
    }
    let mut servers = Vec::new();
    for (server, mut evidence, endpoint, study) in studies {
        let looks = study.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        if let Some(wal) = &mut evidence.wal {
            let later = endpoint.connect_briefly().map_err(Into::into);
            let later = later.and_then(|mut client| server::wal_written(&mut client));
            wal.buffers_still_fill = later.is_ok_and(|it| it.buffers_full > wal.buffers_full);
        }
        match looks.and_then(|looks| Ok((looks, affinity::get(server.pid)?.len()))) {
            Ok((looks, cpus)) => {
                let is_relieved = has_low_class_at_work(daemon.as_ref(), &server);
                evidence.crowding = crowding::find(&looks, cpus).filter(|_| !is_relieved);
                evidence.cpus = cpus;
            }
            Err(why) => {
                let subject = evidence.name.clone();
                gaps.push(Unavailable { check: "crowding", subject, reason: why.to_string() })
            }
        }
        servers.push((server, evidence));
    }
    let mut review = Review::of(&host, &Vec::from_iter(servers.iter().map(|(_, it)| it.clone())));
    if root.is_live() {
        review.add_kernel(&features::missing());
    }
    gaps.into_iter().for_each(|gap| review.withdraw(gap));
    review.unavailable.extend(unreached);
    Ok(Examined { review, servers })
}

/// What huge pages would save the server in `data_dir`; `None` if it has them, or wants none.
pub fn small_pages(
    options: &Options,
    daemon: &Status,
    data_dir: &Path,
) -> Result<Option<SmallPages>> {
    let server = Postmaster::of(data_dir)?.context("the server has stopped")?;
    let role = policy_role(&server, Some(daemon), &options.state_dir);
    let endpoint = server.endpoint().with_role(role.as_deref());
    let evidence = server::examine(&server, &endpoint, &mut Vec::new())?;
    evidence.segment.as_ref().context("only root and the server's owner can see its page size")?;
    Ok(ServerEvidence { steered: steered(Some(daemon), &server), ..evidence }.small_pages())
}

/// `None` also if the daemon will not talk to this user.
pub fn daemon_status(options: &Options) -> Option<Status> {
    client::call_if_running(&options.socket, &Request::Status).ok().flatten()
}

/// Whether the daemon's policy, or else the installed one, may have a `classes` list.
pub fn has_classes(daemon: Option<&Status>) -> bool {
    let Some(status) = daemon else {
        let load = || Loader::default().load(INSTALLED_POLICY, &Root::live());
        return Path::new(INSTALLED_POLICY).exists()
            && !load().is_ok_and(|it| it.policy.each().all(|it| it.classes.is_empty()));
    };
    status.clusters.iter().any(|it| !it.classes.is_empty())
}

fn steered(daemon: Option<&Status>, server: &Postmaster) -> Option<Steered> {
    let Status { clusters, has_clusters, .. } = daemon?;
    let cluster = clusters.iter().find(|it| it.engine.pid == Some(server.pid))?;
    let huge_pages: Option<HugePagesStatus> = cluster.sections.get("huge_pages");
    Some(Steered {
        cluster: has_clusters.then(|| cluster.name.clone()),
        huge_pages: huge_pages.unwrap_or_default().state,
        is_launched: cluster.engine.mode == EngineMode::Launch,
    })
}

fn pooler_port(daemon: Option<&Status>, server: &Postmaster, state_dir: &Path) -> Option<u16> {
    if let Some(Status { clusters, .. }) = daemon {
        let cluster = clusters.iter().find(|it| it.engine.pid == Some(server.pid))?;
        return Some(cluster.poolers.first()?.port);
    }
    let kept = lineup::state_dirs(state_dir).into_iter().filter(|dir| keeper::find(dir).is_some());
    let mut orders = kept.filter_map(|dir| Orders::load(&dir).ok()?);
    Some(orders.find(|it| it.data_dir.as_ref() == Some(&server.data_dir))?.policy.port)
}

/// Whether the daemon holds most of a server's CPU time down already.
fn has_low_class_at_work(daemon: Option<&Status>, server: &Postmaster) -> bool {
    let mut clusters = daemon.iter().flat_map(|it| &it.clusters);
    clusters.any(|it| {
        let running = |is_low: bool| -> f64 {
            let classes =
                it.classes.iter().filter(|class| (class.weight < Weight::PLAIN) == is_low);
            classes.filter_map(|class| Some(class.running? + class.waiting.unwrap_or(0.0))).sum()
        };
        it.engine.pid == Some(server.pid)
            && it.weights.by.is_some()
            && running(true) > running(false)
    })
}
