//! Laying out one screen. Everything fits in 80×24 for up to four nodes.

use numasteer_controllers::classes::text as classes;
use numasteer_controllers::huge_pages::report as huge_pages;
use numasteer_controllers::watch::report as watch;
use numasteer_model::Bytes;
use numasteer_model::status::{ClusterStatus, Pinning, Status};
use numasteer_model::text::{UNKNOWN, cpus, known, percent, printable};
use numasteer_model::watch::WatchStatus;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Modifier};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Table, Wrap};

use super::screen::Screen;
use super::widgets::{gauge, hue, section, table};
use super::{heat_map, sessions, trend};
use crate::history::time;
use crate::live::{clusters, wording};

const HISTORY_KEYS: &str = "←→ step  ↑↓ minute  PgUp PgDn hour  [ ] day  q quits";
const LEAST_TREND_WIDTH: u16 = 30;
const TREND_HEIGHT: u16 = 6;
const WAITS_WIDTH: u16 = 36;
/// With fewer lines than this left, the sessions and the relations stand side by side.
const TALL: u16 = 12;

pub fn draw(frame: &mut Frame, screen: &Screen) {
    match (screen.several(), &screen.lost) {
        (_, Some(why)) if screen.at.is_some() => draw_gap(frame, screen, why),
        (Some(clusters), _) => draw_clusters(frame, screen, clusters),
        _ if wording::is_uniform(screen.status.first()) => draw_one_node(frame, screen),
        (None, _) => draw_one(frame, screen),
    }
}

fn draw_gap(frame: &mut Frame, screen: &Screen, why: &str) {
    let [body, footer] = Layout::vertical([Fill(1), Length(1)]).areas(frame.area());
    let text = Paragraph::new(printable(why)).wrap(Wrap { trim: true });
    frame.render_widget(text.style(hue(screen, Color::Yellow)), body);
    frame.render_widget(hint(screen, ""), footer);
}

fn hint(screen: &Screen, if_live: &str) -> Line<'static> {
    let Some(at) = screen.at else {
        return Line::styled(format!("q quits · {if_live}"), Modifier::DIM);
    };
    let keys = Span::styled(format!("  {HISTORY_KEYS}"), Modifier::DIM);
    Line::from(vec![Span::styled(time::shown(at), Modifier::REVERSED), keys])
}

/// The busiest first, since not all may fit.
fn draw_clusters(frame: &mut Frame, screen: &Screen, all: &[ClusterStatus]) {
    let host = screen.status.first();
    let height =
        u16::try_from(host.nodes.len() + 2).unwrap_or(u16::MAX).min(frame.area().height / 3);
    let [header, nodes, listed, footer] =
        Layout::vertical([Length(1), Length(height), Fill(1), Length(1)]).areas(frame.area());
    let trouble = screen
        .lost
        .clone()
        .or_else(|| all.iter().find_map(|it| Some(format!("{}: {}", it.name, incident(it)?))))
        .or_else(|| warning_of_host(&screen.status));
    let headline = match trouble.or_else(|| all.iter().flat_map(clusters::remarks).next()) {
        Some(text) => Line::styled(printable(&text), hue(screen, Color::Yellow)),
        None => printable(&format!("Policy {}", screen.status.policy_source)).into(),
    };
    frame.render_widget(headline, header);
    let widths = [Length(4), Length(5), Length(9), Length(9), Fill(1)];
    let columns = std::array::from_fn(|at| (clusters::NODE_HEADINGS[at], widths[at]));
    frame.render_widget(table("Nodes", columns, clusters::node_rows(host, all)), nodes);

    let weighed = classes::rows_of_all(all).collect();
    let running = |it: &ClusterStatus| it.pools.iter().filter_map(|pool| pool.running).sum::<f64>();
    let mut all: Vec<&ClusterStatus> = all.iter().collect();
    all.sort_by_key(|it| std::cmp::Reverse((running(it) * 10.0) as u64));
    let cells: Vec<_> = all.into_iter().map(clusters::row).collect();
    // The name gets whatever the other columns leave.
    let columns = std::array::from_fn(|at| {
        let heading = clusters::headings(host)[at];
        let widths = cells.iter().map(|row| row[at].len());
        let widest = widths.fold(heading.trim_start_matches('>').len(), usize::max);
        (heading, if at == 0 { Fill(1) } else { Length(widest.min(20) as u16) })
    });
    let title = format!("{} clusters", cells.len());
    let listed = draw_classes(frame, listed, "Classes", weighed);
    frame.render_widget(table(&title, columns, cells.into_iter()), listed);
    frame.render_widget(hint(screen, "`top --cluster NAME` shows one in full"), footer);
}

fn rows(count: usize) -> u16 {
    u16::try_from(count).unwrap_or(u16::MAX)
}

fn draw_one_node(frame: &mut Frame, screen: &Screen) {
    let cluster = screen.status.first();
    let (headlines, now) =
        (headlines(screen, frame.area().width), WatchStatus::of(cluster).and_then(|it| it.now));
    let [header, middle, rest, footer] = Layout::vertical([
        Length(rows(headlines.len())),
        Length(TREND_HEIGHT + 1),
        Fill(1),
        Length(1),
    ])
    .areas(frame.area());
    let [busy, waits] = Layout::horizontal([Fill(1), Length(WAITS_WIDTH)]).spacing(2).areas(middle);
    frame.render_widget(Paragraph::new(headlines), header);
    trend::sessions(frame, busy, screen);
    frame.render_widget(sessions::waits(now.as_ref()), waits);
    draw_lists(frame, rest, screen);
    frame.render_widget(hint(screen, "`numasteerctl why` explains what was slow"), footer);
}

fn draw_one(frame: &mut Frame, screen: &Screen) {
    let cluster = screen.status.first();
    let (headlines, heat) =
        (headlines(screen, frame.area().width), heat_map::lines(cluster, screen.colour));
    let most = frame.area().height / 3;
    let heat_width = heat.iter().map(Line::width).max().map_or(0, rows).max(18);
    let [header, middle, nodes, rest, footer] = Layout::vertical([
        Length(rows(headlines.len())),
        Length(rows(heat.len() + 1).max(TREND_HEIGHT).min(most)),
        Length(rows(wording::nodes_with_pools(cluster).count() + 2).min(most)),
        Fill(1),
        Length(1),
    ])
    .areas(frame.area());
    let heat_width = heat_width.min(middle.width.saturating_sub(LEAST_TREND_WIDTH));
    let [remote, heat_area] =
        Layout::horizontal([Fill(1), Length(heat_width)]).spacing(2).areas(middle);

    frame.render_widget(Paragraph::new(headlines), header);
    trend::remote_share(frame, remote, screen);
    frame.render_widget(Paragraph::new(heat).block(section("Buffer accesses")), heat_area);
    frame.render_widget(node_table(cluster), nodes);
    draw_lists(frame, rest, screen);
    let caveat = format!("the remote share {}", wording::REMOTE_CAVEAT);
    frame.render_widget(hint(screen, &caveat), footer);
}

/// The busiest sessions, the hot relations and the classes.
fn draw_lists(frame: &mut Frame, area: Rect, screen: &Screen) {
    let cluster = screen.status.first();
    let title = format!("Classes: weights {}", classes::state(cluster).unwrap_or_default());
    let rows = cluster.classes.iter().map(classes::row).collect();
    let area = draw_classes(frame, area, &printable(&title), rows);
    let [busiest, relations] = match cluster.relations.is_empty() {
        false if area.height >= TALL => Layout::vertical([Fill(1); 2]).areas(area),
        false if !wording::is_uniform(cluster) => {
            Layout::horizontal([Fill(1); 2]).spacing(2).areas(area)
        }
        _ => [area, Rect::ZERO],
    };
    let now = WatchStatus::of(cluster).and_then(|it| it.now);
    frame.render_widget(sessions::busiest(now.as_ref(), busiest.width), busiest);
    frame.render_widget(relation_table(cluster), relations);
}

/// At the foot of `area`, and returns what is left of it.
fn draw_classes(frame: &mut Frame, area: Rect, title: &str, rows: Vec<[String; 6]>) -> Rect {
    let wanted =
        if rows.is_empty() { 0 } else { u16::try_from(rows.len() + 2).unwrap_or(u16::MAX) };
    let [rest, own] =
        Layout::vertical([Fill(1), Length(wanted.min(area.height * 2 / 3))]).areas(area);
    let columns = std::array::from_fn(|at| {
        (classes::HEADINGS[at], if at == 0 { Fill(1) } else { Length(8) })
    });
    frame.render_widget(table(title, columns, rows.into_iter()), own);
    rest
}

fn headlines(screen: &Screen, width: u16) -> Vec<Line<'static>> {
    let status = &screen.status;
    let line = |label: &str, text: &str| {
        Line::from(vec![
            Span::styled(format!("{label:11}"), Modifier::BOLD),
            clipped(&printable(text), usize::from(width).saturating_sub(11)).into(),
        ])
    };
    let (cluster, is_uniform) = (status.first(), wording::is_uniform(status.first()));
    let sessions = WatchStatus::of(cluster).unwrap_or_default();
    let trouble = screen.lost.clone().or_else(|| incident(cluster)).or_else(|| warning(status));
    let second = match trouble {
        Some(text) => line("Attention", &text).style(hue(screen, Color::Yellow)),
        None if is_uniform => line("Host", &host(cluster, &sessions)),
        None => line("Placement", &wording::placement(status)),
    };
    vec![
        line("Engine", &wording::engine(&cluster.engine)),
        second,
        line("Clients", &sessions::line(&sessions, watch::clients)),
        line("Sessions", &sessions::line(&sessions, |now| watch::time(&now.time))),
        line("Memory", &memory(cluster)),
        line("Disk", &sessions::line(&sessions, watch::disk)),
    ]
}

fn incident(cluster: &ClusterStatus) -> Option<String> {
    Some(watch::headline(WatchStatus::of(cluster)?.current()?))
}

/// Of one node.
fn host(cluster: &ClusterStatus, sessions: &WatchStatus) -> String {
    let node = cluster.nodes.first();
    let busy =
        node.and_then(|it| Some(format!("{} of {} CPUs busy", percent(it.busy?), it.cpus.len())));
    let free = node.and_then(|it| Some(format!("{} free", it.free_bytes?.human())));
    let others = sessions.now.iter().flat_map(|now| &now.others);
    let others = others.map(|it| format!("{} {}", it.command(), cpus(it.cpus)));
    let paused = cluster.paused.then(|| "paused".to_owned());
    Vec::from_iter([paused, busy, free].into_iter().flatten().chain(others)).join(", ")
}

fn clipped(text: &str, room: usize) -> String {
    if text.chars().count() <= room {
        return text.into();
    }
    text.chars().take(room.saturating_sub(1)).chain(['…']).collect()
}

fn warning(status: &Status) -> Option<String> {
    let engine = &status.first().engine;
    (engine.detail.clone().filter(|_| engine.pid.is_none()))
        .or_else(|| status.first().poolers.iter().find_map(crate::live::poolers::trouble))
        .or_else(|| warning_of_host(status))
        .or_else(|| wording::pending_restart(&engine.pending_restart))
}

fn warning_of_host(status: &Status) -> Option<String> {
    let refused = status.last_reload_error.as_ref().map(|_| "the policy files are bad");
    let what = refused.or(status.host.drift.first().map(|_| "host settings have drifted"))?;
    Some(format!("{what}; see `numasteerctl status`"))
}

fn memory(cluster: &ClusterStatus) -> String {
    let Some(segment) = &cluster.segment else { return UNKNOWN.into() };
    let (size, page) = (segment.size_bytes.human(), segment.page_size_bytes);
    let private = cluster.private_local_share.map(percent);
    let private = private.map_or_else(String::new, |share| format!(", private {share} local"));
    let huge =
        huge_pages::of(cluster).map(|it| huge_pages::summary(&it)).filter(|it| !it.is_empty());
    let pages = huge.map_or(format!(" on {page} pages"), |huge| format!(", {huge}"));
    match wording::is_uniform(cluster) {
        true => format!("{size} shared{pages}"),
        false => format!("{size} shared{pages}, {} moved{private}", cluster.moved_bytes.human()),
    }
}

fn node_table(cluster: &ClusterStatus) -> Table<'static> {
    let columns = [
        ("NODE", Length(4)),
        ("BUSY", Length(15)),
        (">RESIDENT", Length(9)),
        ("POOL CPUS", Fill(1)),
        (">BACKENDS", Length(8)),
        (">RUNNING", Length(7)),
        (">WAITING", Length(7)),
    ];
    let rows = wording::nodes_with_pools(cluster).map(|(node, pool)| {
        [
            node.id.to_string(),
            known(node.busy, gauge),
            known(node.segment_bytes, Bytes::human),
            known(pool, |pool| pool.cpus.to_string()),
            wording::backends_in(pool),
            known(pool.and_then(|pool| pool.running), cpus),
            known(pool.and_then(|pool| pool.waiting), cpus),
        ]
    });
    match wording::backends(cluster).filter(|_| cluster.placement.pinning == Pinning::None) {
        Some(backends) => table(&format!("Nodes (backends are {backends})"), columns, rows),
        None => table("Nodes and pools", columns, rows),
    }
}

fn relation_table(cluster: &ClusterStatus) -> Table<'static> {
    const TITLE: &str = "Hot relations";
    let all = cluster.relations.iter();
    if wording::is_uniform(cluster) {
        let rows = all.map(|it| [wording::relation(it), gauge(it.share)]);
        return table(TITLE, [("RELATION", Fill(1)), ("SHARE", Length(15))], rows);
    }
    let columns = [
        ("RELATION", Fill(1)),
        (">SHARE", Length(5)),
        (">REMOTE", Length(6)),
        (">NODE", Length(6)),
    ];
    let rows = all.map(|it| {
        [
            wording::relation(it),
            percent(it.share),
            percent(it.remote_share),
            wording::relation_home(it),
        ]
    });
    table(TITLE, columns, rows)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use numasteer_model::status::Status;
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;
    use crate::live::example;

    fn drawn(screen: &Screen, width: u16, height: u16) -> TestBackend {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| draw(frame, screen)).unwrap();
        terminal.backend().clone()
    }

    fn alone(nodes: u32) -> Status {
        example::status(nodes)
    }

    #[test]
    fn several_clusters_are_shown_side_by_side() {
        let mut each = example::status(4).no_cluster;
        each.placement.shape = numasteer_model::status::Shape::Confined;
        each.placement.nodes = "2".parse().unwrap();
        let cluster = |name: &str| ClusterStatus { name: name.parse().unwrap(), ..each.clone() };
        let status = Status {
            has_clusters: true,
            clusters: vec![cluster("shop"), cluster("postgresql@15-main")],
            ..alone(4)
        };
        let text = drawn(&Screen::new(status, Duration::from_secs(1), false), 80, 24).to_string();
        for wanted in ["2 clusters", "shop, postgresql@15-main", "\"postgresql@15-main ", "4%"] {
            assert!(text.contains(wanted), "no {wanted:?} in\n{text}");
        }
    }

    #[test]
    fn classes_are_shown_with_the_reason_why_they_are_not_in_force() {
        let mut screen = screen(2);
        let class = serde_json::json!({"name": "reports\x1b", "weight": 1, "waiting": 6.5});
        screen.status.first_mut().classes = vec![serde_json::from_value(class).unwrap()];
        screen.status.first_mut().weights.reason = Some("paused".into());
        let text = drawn(&screen, 80, 24).to_string();
        for wanted in ["weights not in force: paused", "reports", "6.5", "shop/public"] {
            assert!(text.contains(wanted) && !text.contains('\x1b'), "no {wanted:?} in\n{text}");
        }
    }

    fn screen(nodes: u32) -> Screen {
        Screen::new(alone(nodes), Duration::from_secs(1), false)
    }

    #[test]
    fn up_to_four_nodes_show_whole_at_80_by_24() {
        for nodes in [2, 4] {
            let text = drawn(&screen(nodes), 80, 24).to_string();
            let last = nodes - 1;
            let pool = format!("{}-{}", last * 16, last * 16 + 15);
            for wanted in [
                &format!("mem {last}"),
                &format!("cpus {last}"),
                &pool,
                "shop/public",
                "1234 transactions",
                "lock 6",
                "shop/web",
                "nvme0n1",
            ] {
                assert!(text.contains(wanted), "no {wanted:?} in\n{text}");
            }
        }
    }

    #[test]
    fn one_node_shows_its_sessions_and_nothing_remote() {
        let text = drawn(&screen(1), 80, 24).to_string();
        for wanted in ["1234 transactions", "Lock:tuple", "shop/web", "80 MB", "nvme0n1: 4 ms"] {
            assert!(text.contains(wanted), "no {wanted:?} in\n{text}");
        }
        assert!(
            ["emote", "REMOTE", "moved", "mem 0"].iter().all(|it| !text.contains(it)),
            "{text}"
        );
    }

    #[test]
    fn no_size_of_terminal_or_host_breaks_it_and_no_colour_is_forced() {
        for (nodes, width, height) in [
            (0, 80, 24),
            (64, 80, 24),
            (4, 1, 1),
            (1, 1, 1),
            (1, 200, 60),
            (4, 20, 5),
            (16, 200, 60),
        ] {
            let backend = drawn(&screen(nodes), width, height);
            assert!(backend.buffer().content.iter().all(|cell| cell.fg == Color::Reset));
        }
    }

    #[test]
    fn a_closed_pooler_free_backends_and_a_share_under_its_floor_read_true() {
        let mut screen = screen(2);
        screen.status.first_mut().poolers.push(example::closed_pooler());
        screen.status.first_mut().remote_share_floor = Some(0.2);
        let text = drawn(&screen, 80, 24).to_string();
        for wanted in
            ["lets no new client in: stale rules", "where it last ran", "4%, at its floor"]
        {
            assert!(text.contains(wanted), "no {wanted:?} in\n{text}");
        }
    }

    #[test]
    fn a_lost_daemon_is_announced_until_it_is_back() {
        let mut screen = screen(2);
        screen.update(Err(anyhow::anyhow!("numasteerd is not running")));
        let lost = drawn(&screen, 80, 24).to_string();
        assert!(lost.contains("not running") && !lost.contains('%'), "{lost}");
        screen.update(Ok(alone(2)));
        assert!(!drawn(&screen, 80, 24).to_string().contains("not running"));
        assert_eq!(screen.trend, [Some(0.04), None, Some(0.04)]);
    }
}
