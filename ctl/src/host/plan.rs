//! `plan`

use anyhow::Result;
use numasteer_model::host::Plan;
use numasteer_model::host::report::Effect;
use numasteer_model::policy::{EngineMode, Policy, PoolsBy, Strategy};
use numasteer_postgres::lineup::{self, Known, Member, Presence};

use super::render::{self, NotedTable, wrapped};
use super::replacing;
use super::session::{Session, failure};
use crate::output;

/// Whether an apply would go ahead.
pub fn run(session: &Session, source: &str) -> Result<bool> {
    let policies = session.load(source)?.policy;
    let mut plan = session.host.plan(&session.needs(&policies)?).map_err(failure)?;
    plan.warnings.extend(replacing::consequences(session, source));
    let mut modes = policies.each().map(|policy| policy.engine.mode);
    let engine = modes.find(|mode| *mode != EngineMode::None).unwrap_or_default();
    let pools_by = policies.defaults.pools.by;
    output::show(session.options, &plan, |plan| {
        text(plan, engine, pools_by) + &clusters(session, &policies)
    })?;
    Ok(plan.refusals.is_empty())
}

fn text(plan: &Plan, engine: EngineMode, pools_by: PoolsBy) -> String {
    let rows = [&plan.changes, &plan.unchanged, &plan.unsupported]
        .map(|rows| render::folded(rows))
        .concat();
    let mut table = NotedTable::new(["KEY", "CURRENT", "WANTED", "EFFECT"]);
    for (index, row) in rows.iter().enumerate() {
        let is_repeated = rows.get(index + 1).is_some_and(|next| {
            next.why == row.why && next.key.contains('[') && next.effect == row.effect
        });
        let why = (!is_repeated && row.effect != Effect::Unsupported).then(|| row.why.clone());
        let cells =
            [&row.key, render::or_dash(&row.current), &row.wanted, render::effect(row.effect)];
        table
            .row(cells, why.into_iter().chain(row.note.clone()).chain(render::owners(&row.owners)));
    }
    for row in render::folded(&plan.while_steering) {
        table.row([&row.key, render::or_dash(&row.current), &row.wanted, "while steering"], []);
    }
    let counts = match [&plan.changes, &plan.unchanged, &plan.unsupported].map(Vec::len) {
        [0, 0, 0] => "the policy sets nothing".into(),
        [changes, same, lacking] => {
            format!("{changes} to change, {same} unchanged, {lacking} unsupported")
        }
    };
    let unknown = plan.changes.iter().filter(|row| row.effect == Effect::Unknown).count();
    let unknown = if unknown > 0 {
        format!(" ({unknown} unreadable, counted as changes)")
    } else {
        String::new()
    };
    table.render()
        + &wrapped("Host:       ", &(counts + &unknown))
        + &huge_pages(plan)
        + &layout(plan, engine, pools_by)
        + &render::each("Warning:    ", &plan.warnings)
        + &render::each("Refused:    ", &plan.refusals)
}

/// Those that the policy would have now.
fn clusters(session: &Session, policy: &Policy) -> String {
    if !policy.has_clusters {
        return String::new();
    }
    let state_dir = &session.options.state_dir;
    let known = if session.root.is_live() { Known::look(state_dir) } else { Known::default() };
    let line = |Member { name, policy, presence, .. }: Member| {
        let place = match (&policy.engine.data_dir, presence) {
            (Some(dir), _) => format!(", in {}", dir.display()),
            (None, Presence::Unmatched) => ", not found yet".into(),
            (None, _) => String::new(),
        };
        let how =
            format!("{:?}, {:?}", policy.engine.mode, policy.placement.strategy).to_lowercase();
        let primary = policy.engine.standby_of.as_ref();
        let copy = primary.map(|primary| format!(", copied from {primary} as its standby"));
        let by_cache = (policy.pools.by == PoolsBy::Cache).then_some(", pools by cache");
        let how = how + by_cache.unwrap_or_default();
        format!("{name} ({how}){place}{}", copy.unwrap_or_default())
    };
    let lines: Vec<String> =
        lineup::members(policy, &known, state_dir).into_iter().map(line).collect();
    render::each("Cluster:    ", &lines)
}

fn huge_pages(plan: &Plan) -> String {
    let Some(pool) = &plan.hugepages else { return String::new() };
    let size = format!("{} in {} pages", pool.total_bytes.human(), pool.page_size_bytes);
    let restart = pool.restart.as_ref().map(|restart| format!(". {restart}")).unwrap_or_default();
    wrapped("Huge pages: ", &(size + &restart))
}

fn layout(Plan { pools, placement, .. }: &Plan, engine: EngineMode, by: PoolsBy) -> String {
    let pool = |(node, cpus)| match pools.memory_node.get(node).filter(|memory| *memory != node) {
        Some(memory) => format!("node {node} (CPUs {cpus}; memory of node {memory})"),
        None => format!("node {node} (CPUs {cpus})"),
    };
    let pools: Vec<String> = pools.cpus.iter().map(pool).collect();
    let placement = match placement.strategy {
        Strategy::Off => "off".into(),
        _ if engine == EngineMode::None => "none, since the policy has no engine".into(),
        strategy => format!("{strategy:?}, on nodes {}", placement.nodes).to_lowercase(),
    };
    let scope = if by == PoolsBy::Cache { "one for each last-level cache of " } else { "" };
    wrapped("Pools:      ", &format!("{scope}{}", pools.join(", ")))
        + &wrapped("Placement:  ", &placement)
}
