//! `status`: one screen on the daemon, its engine and where things are.

use numasteer_controllers::REGISTRY;
use numasteer_controllers::huge_pages::report as huge_pages;
use numasteer_model::Bytes;
use numasteer_model::placement::Backends;
use numasteer_model::protocol::Request;
use numasteer_model::status::{ClientStatus, ClusterStatus, HostState, HostStatus, Status};
use numasteer_model::text::{UNKNOWN, cpus, known, percent};

use super::wording::{self, labelled, table, unavailable};
use super::{client, clusters, poolers, standby};
use crate::CommonOptions;
use crate::history::{Store, time};
use crate::output::{self, Table};

/// `--json` has the longer lists.
const LISTED: usize = 8;

#[derive(clap::Args)]
#[command(after_help = time::HELP)]
pub struct Args {
    /// Show the stored status of that time; no daemon is needed
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    at: Option<u64>,
}

pub fn run(args: &Args, options: &CommonOptions) -> anyhow::Result<()> {
    let Some(at) = args.at else {
        return Ok(output::show(options, &client::ask(options, Request::Status)?, whole)?);
    };
    Ok(output::show(options, &Store::open(options)?.at(at)?, |recorded| {
        labelled("Recorded", &time::shown(recorded.unix_time)) + &whole(&recorded.status)
    })?)
}

fn whole(status: &Status) -> String {
    let parts = REGISTRY.iter().map(|controller| (controller.text)(status));
    let parts = parts.filter(|blocks| !blocks.is_empty()).map(|it| wording::blocks(&it));
    parts.fold(clusters_of(status), |text, part| text + "\n" + &part)
}

fn clusters_of(status: &Status) -> String {
    match &status.clusters[..] {
        [only] => {
            let name = status.has_clusters.then(|| labelled("Cluster", only.name.as_str()));
            name.unwrap_or_default()
                + &standby::lines(only)
                + &render(status)
                + &clients(only)
                + &poolers::admission(only)
        }
        _ if !status.has_clusters => render(status),
        _ => render_all(status),
    }
}

fn render_all(status: &Status) -> String {
    let clusters = &status.clusters;
    let head = labelled("Policy", &status.policy_source) + &labelled("Host", &host(&status.host));
    let rows = table(clusters::headings(status.first()), clusters.iter().map(clusters::row));
    let nodes = table(clusters::NODE_HEADINGS, clusters::node_rows(status.first(), clusters));
    let limitations = clusters.iter().flat_map(clusters::remarks).collect();
    let all = ClusterStatus { limitations, ..ClusterStatus::default() };
    let hint = "`numasteerctl status --cluster NAME` shows one in full.\n";
    let parts = [
        Some(head),
        Some(rows.map_or("No cluster is running.\n".into(), |rows| rows + hint)),
        Some(clusters.iter().map(standby::lines).collect::<String>()).filter(|it| !it.is_empty()),
        nodes,
        Some(attention(status, &all)).filter(|text| !text.is_empty()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

fn render(status: &Status) -> String {
    let cluster = status.first();
    let parts = [
        Some(summary(status)),
        nodes(cluster),
        accesses(cluster).filter(|_| !wording::is_uniform(cluster)),
        tenants(cluster),
        poolers::rows(cluster),
        relations(cluster),
        Some(attention(status, cluster)).filter(|text| !text.is_empty()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n")
}

fn summary(status: &Status) -> String {
    let cluster = status.first();
    let engine = &cluster.engine;
    let mut text = labelled("Engine", &wording::engine(engine));
    text.extend(engine.data_dir.iter().map(|dir| labelled("", &dir.display().to_string())));
    text.extend(engine.detail.iter().map(|detail| labelled("", detail)));
    text += &labelled("Policy", &status.policy_source);
    text += &labelled("Host", &host(&status.host));
    text += &labelled("Placement", &wording::placement(status));
    let backends = wording::backends(cluster).filter(|_| !wording::is_uniform(cluster));
    text.extend(backends.map(|backends| labelled("Backends", backends)));
    if let Some(segment) = &cluster.segment {
        let kind = if segment.huge_pages { "huge pages" } else { "pages" };
        let (size, page) = (segment.size_bytes.human(), segment.page_size_bytes);
        let moved = match wording::is_uniform(cluster) {
            true => String::new(),
            false => format!("; {} moved so far", cluster.moved_bytes.human()),
        };
        // The kernel gives a page its memory, and a node, only when it is first used.
        let resident: Option<Vec<Bytes>> =
            cluster.nodes.iter().map(|it| it.segment_bytes).collect();
        let resident =
            resident.filter(|parts| !parts.is_empty()).map_or_else(String::new, |parts| {
                format!(", {} of it resident", parts.into_iter().sum::<Bytes>().human())
            });
        // Those of a segment that is partly on transparent huge pages have a line of their own.
        let is_mixed =
            huge_pages::of(cluster).is_some_and(|it| !it.usage.is_reserved && it.share > Some(0.0));
        let pages = if is_mixed { String::new() } else { format!(" on {page} {kind}") };
        let line = format!("{size}{pages}{resident}{moved}");
        text += &labelled("Segment", &line);
    }
    if wording::is_uniform(cluster) { text } else { text + &locality(cluster) }
}

fn host(host: &HostStatus) -> String {
    let state = match (host.state, host.settings) {
        (HostState::Unmanaged, _) => "left alone".into(),
        (HostState::Applied, 0) => "no setting is changed".into(),
        (HostState::Applied, 1) => "1 setting applied".into(),
        (HostState::Applied, count) => format!("{count} settings applied"),
        (HostState::Failed, _) => "settings not applied".into(),
        (HostState::RolledBack, _) => "rolled back until `numasteerctl reload` or `apply`".into(),
    };
    match &host.detail {
        Some(detail) => format!("{state}: {detail}"),
        None => state,
    }
}

fn locality(cluster: &ClusterStatus) -> String {
    let mut text = match cluster.remote_share {
        Some(share) => {
            let all = cluster.remote_share_all.map(percent);
            let all = all.map_or_else(String::new, |all| format!(", {all} in the whole segment"));
            labelled("Remote", &format!("{} of buffer accesses{all}", percent(share)))
                + &labelled("", &format!("({})", wording::REMOTE_CAVEAT))
                + &labelled("Floor", &floor(cluster))
        }
        None => {
            let all = cluster.remote_share_all.map(|all| {
                let caveat = wording::REMOTE_CAVEAT;
                labelled("", &format!("{} in the whole segment ({caveat})", percent(all)))
            });
            labelled("Remote", &unavailable(cluster.remote_share_reason.as_deref()))
                + &all.unwrap_or_default()
        }
    };
    if cluster.segment.is_some() {
        let private = match cluster.private_local_share {
            Some(share) => {
                format!("{} of the backends' sampled own memory is local", percent(share))
            }
            None => unavailable(cluster.private_local_share_reason.as_deref()),
        };
        text += &labelled("Private", &private);
    }
    if let Some(share) = cluster.placement.away_from_packets_share.map(percent) {
        text += &labelled("Packets", &format!("{share} of busy backends are away from theirs"));
    }
    text
}

fn floor(cluster: &ClusterStatus) -> String {
    let why = cluster.remote_share_floor_reason.as_deref();
    let floor = match (cluster.remote_share_floor, wording::floor_below_share(cluster)) {
        (None, _) => return unavailable(why),
        (Some(_), Some(floor)) => format!("{} is reachable", percent(floor)),
        (Some(_), None) => "reached".into(),
    };
    why.map_or(floor.clone(), |why| format!("{floor}: {why}"))
}

fn nodes(cluster: &ClusterStatus) -> Option<String> {
    let headings =
        ["NODE", ">BUSY", ">FREE", ">RESIDENT", "POOL CPUS", ">BACKENDS", ">RUNNING", ">WAITING"];
    let rows = wording::nodes_with_pools(cluster).map(|(node, pool)| {
        [
            node.id.to_string(),
            known(node.busy, percent),
            known(node.free_bytes, Bytes::human),
            known(node.segment_bytes, Bytes::human),
            known(pool, |pool| pool.cpus.to_string()),
            wording::backends_in(pool),
            known(pool.and_then(|pool| pool.running), cpus),
            known(pool.and_then(|pool| pool.waiting), cpus),
        ]
    });
    table(headings, rows)
}

fn accesses(cluster: &ClusterStatus) -> Option<String> {
    cluster.remote_share?;
    let nodes = wording::nodes_in_use(cluster);
    let columns = nodes.iter().map(|to| format!(">TO {to}"));
    let mut table = Table::new(std::iter::once("ACCESSES".into()).chain(columns));
    for &from in &nodes {
        let shares = nodes.iter().map(|&to| known(wording::access(cluster, from, to), percent));
        table.row(std::iter::once(format!("from node {from}")).chain(shares));
    }
    Some(table.to_string())
}

fn tenants(cluster: &ClusterStatus) -> Option<String> {
    let rows = cluster.tenants.iter().take(LISTED).map(|tenant| {
        [
            tenant.name.clone(),
            if tenant.nodes.is_empty() { "any".into() } else { tenant.nodes.to_string() },
            tenant.backends.to_string(),
            cpus(tenant.running),
            tenant.best_port.map_or_else(String::new, |port| port.to_string()),
        ]
    });
    let ports = if cluster.poolers.is_empty() { "" } else { ">BEST PORT" };
    table(["TENANT", "NODES", ">BACKENDS", ">RUNNING", ports], rows)
}

fn clients(cluster: &ClusterStatus) -> String {
    let row = |it: &ClientStatus| [it.program.clone(), it.pid.to_string(), it.cpus.to_string()];
    let rows =
        table(["PINNED CLIENT", ">PID", "CPUS"], cluster.clients.iter().take(LISTED).map(row));
    rows.map(|rows| format!("\n{rows}")).unwrap_or_default()
}

fn relations(cluster: &ClusterStatus) -> Option<String> {
    let hottest = cluster.relations.iter().take(LISTED);
    if wording::is_uniform(cluster) {
        let rows = hottest.map(|it| [wording::relation(it), percent(it.share)]);
        return table(["HOTTEST RELATIONS", ">SHARE"], rows);
    }
    let rows = hottest.map(|relation| {
        [
            wording::relation(relation),
            percent(relation.share),
            percent(relation.remote_share),
            wording::relation_home(relation),
        ]
    });
    table(["HOTTEST RELATIONS", ">SHARE", ">REMOTE", "NODE"], rows)
}

/// What differs from the policy files, or from what they ask for.
fn attention(status: &Status, cluster: &ClusterStatus) -> String {
    let overrides = status.overrides.iter().map(|(key, value)| format!("{key} = {value}"));
    let pins =
        cluster.pins.iter().map(|pin| format!("{} on node {}", Backends::from(pin), pin.node));
    let drift = status.host.drift.iter().map(|drift| {
        let current = drift.current.as_deref().unwrap_or(UNKNOWN);
        format!("{} is {current}; the policy wants {}", drift.key, drift.wanted)
    });
    let pending = wording::pending_restart(&cluster.engine.pending_restart);
    let refused = status.last_reload_error.iter().filter_map(|error| error.lines().next());
    let sections: [(&str, Vec<String>); 7] = [
        ("Overrides", overrides.collect()),
        ("Pins", pins.collect()),
        ("Pending", pending.into_iter().collect()),
        ("Drift", drift.collect()),
        ("Not loaded", refused.map(String::from).collect()),
        ("Skipped", status.host.skipped.clone()),
        ("Limits", cluster.limitations.clone()),
    ];
    let mut text = String::new();
    for (label, entries) in sections {
        for (index, entry) in entries.iter().take(LISTED).enumerate() {
            text += &labelled(if index == 0 { label } else { "" }, entry);
        }
        if entries.len() > LISTED {
            text += &labelled("", &format!("and {} more; see --json", entries.len() - LISTED));
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::super::example;
    use super::*;

    #[test]
    fn four_nodes_fit_in_80_columns_with_the_caveat() {
        let text = render(&example::status(4));
        assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
        for wanted in ["not DRAM traffic", "from node 3", "shop/public.orders", "pools.reserve = 1"]
        {
            assert!(text.contains(wanted), "no {wanted:?} in\n{text}");
        }
    }

    #[test]
    fn one_node_has_no_remote_share_and_no_moves() {
        let shown = |nodes| {
            let mut status = example::status(nodes);
            status.first_mut().segment = Some(
                serde_json::from_value(
                    serde_json::json!({"size_bytes": 1, "page_size_bytes": 1, "huge_pages": false}),
                )
                .unwrap(),
            );
            let text = render(&status);
            ["Remote", "REMOTE", "ACCESSES", "moved", "public.orders"].map(|it| text.contains(it))
        };
        assert_eq!([shown(1), shown(2)], [[false, false, false, false, true], [true; 5]]);
    }

    #[test]
    fn an_unknown_share_gives_its_reason_and_no_figure() {
        let mut status = Status::default();
        status.first_mut().remote_share_reason = Some("perf events are not allowed".into());
        let text = render(&status);
        assert!(text.contains("unavailable: perf events are not allowed"), "{text}");
        assert!(!text.contains('%'), "{text}");
    }

    #[test]
    fn a_share_at_or_under_its_floor_has_reached_it() {
        let mut status = example::status(2);
        for (floor, line) in [(0.01, "1% is reachable"), (0.039, "reached"), (0.2, "reached")] {
            status.first_mut().remote_share_floor = Some(floor);
            let text = render(&status);
            assert!(text.contains(&labelled("Floor", line)), "{text}");
        }
    }

    #[test]
    fn backends_that_are_only_watched_are_not_said_to_be_held() {
        let mut status = example::status(2);
        assert!(render(&status).contains("not pinned; each counts on the node where it last ran"));
        status.first_mut().placement.pinning = numasteer_model::status::Pinning::Affinity;
        assert!(!render(&status).contains("not pinned"));
        status.first_mut().pools[0].running = None;
        assert_eq!(wording::backends_in(status.first().pools.first()), UNKNOWN);
    }

    #[test]
    fn a_running_pooler_says_why_it_lets_nobody_in() {
        let mut status = example::status(1);
        status.first_mut().poolers.push(example::closed_pooler());
        let text = render(&status);
        assert!(text.contains("pid 7, but lets no new client in: stale rules"), "{text}");
    }

    #[test]
    fn users_text_cannot_reach_the_terminal_raw() {
        let mut status = example::status(2);
        status.first_mut().relations[0].name = "\x1b[2J".into();
        status.first_mut().limitations.push("\x1b]0;title\x07".into());
        assert!(!render(&status).contains(['\x1b', '\x07']));
    }
}
