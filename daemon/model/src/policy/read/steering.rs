//! The keys of `pools` and `placement`.

use crate::policy::fields::{Field, Reading};
use crate::policy::schema::{self, Form};
use crate::policy::yaml::{Node, Value};
use crate::policy::{PlacementPolicy, PoolerPolicy, PoolsPolicy, Result, Rule};
use crate::{Bytes, NodeId, Rate};

const ASSIGNMENTS: &[&str] = &["auto", "spread", "database", "role", "application"];
const STRATEGIES: &[&str] = &["adaptive", "interleave", "confine", "off"];
const LARGEST_COUNT: u64 = 1_000_000;
const PGBOUNCER_PORT: u16 = 6432;

pub const POOLS: &[Field<PoolsPolicy>] = &[
    Field {
        key: "nodes",
        doc: "The nodes that get a pool; `all` is every usable node that has CPUs.",
        form: Form::Values,
        read: |pools, node, _| node.selection().map(|v| pools.nodes = v),
    },
    Field {
        key: "cpus",
        doc: "`all`, or a CPU list; a pool is its node's share of it.",
        form: Form::Values,
        read: |pools, node, _| node.selection().map(|v| pools.cpus = v),
    },
    Field {
        key: "reserve",
        doc: "Cores on each node kept out of the pools.",
        form: Form::Number,
        read: |pools, node, _| node.or_default(|n| n.number(0, 65_535)).map(|v| pools.reserve = v),
    },
    Field {
        key: "assign",
        doc: "How backends that no rule matches are grouped; `auto` goes by what they touch.",
        form: Form::Choice(ASSIGNMENTS),
        read: |pools, node, _| {
            node.or_default(|n| n.keyword(ASSIGNMENTS)).map(|v| pools.assign = v)
        },
    },
    Field {
        key: "rules",
        doc: "The first rule that matches a backend decides its node.",
        form: Form::Built(|| schema::list_of(schema::section(RULE))),
        read: rules,
    },
    Field {
        key: "pooler",
        doc: "One PgBouncer for each node; `off` for none.",
        form: Form::Built(|| schema::or_scalar(schema::section(POOLER))),
        read: pooler,
    },
];

pub const PLACEMENT: &[Field<PlacementPolicy>] = &[
    Field {
        key: "strategy",
        doc: "How the shared segment is placed; `off` only observes.",
        form: Form::Choice(STRATEGIES),
        read: |placement, node, _| {
            node.or_default(|n| n.keyword(STRATEGIES)).map(|v| placement.strategy = v)
        },
    },
    Field {
        key: "nodes",
        doc: "The nodes that may hold the segment; `all` leaves out GPU and CXL memory.",
        form: Form::Values,
        read: |placement, node, _| node.selection().map(|v| placement.nodes = v),
    },
    Field {
        key: "move_budget",
        doc: "The most memory moved in a second, such as 200MB/s. Unstated, it grows with the segment.",
        form: Form::Scalar,
        read: |placement, node, reading| {
            let budget = node.unless_null(rate)?;
            if budget.is_none() {
                reading.origins.forget(crate::policy::MOVE_BUDGET);
            }
            placement.move_budget = budget.unwrap_or(PlacementPolicy::default().move_budget);
            Ok(())
        },
    },
];

#[derive(Default)]
struct RuleParts {
    database: Option<String>,
    role: Option<String>,
    application: Option<String>,
    node: Option<NodeId>,
}

const RULE: &[Field<RuleParts>] = &[
    Field {
        key: "database",
        doc: "Matches backends of this database.",
        form: Form::Scalar,
        read: |rule, node, _| node.unless_null(Node::name).map(|v| rule.database = v),
    },
    Field {
        key: "role",
        doc: "Matches backends logged in as this role.",
        form: Form::Scalar,
        read: |rule, node, _| node.unless_null(Node::name).map(|v| rule.role = v),
    },
    Field {
        key: "application",
        doc: "Matches backends with this application_name.",
        form: Form::Scalar,
        read: |rule, node, _| node.unless_null(Node::name).map(|v| rule.application = v),
    },
    Field {
        key: "node",
        doc: "The pool that they go to.",
        form: Form::Number,
        read: |rule, node, _| node.number(0, 65_535).map(|id| rule.node = Some(NodeId(id))),
    },
];

const POOLER: &[Field<PoolerPolicy>] = &[
    Field {
        key: "port",
        doc: "The first node's port, 6432 by default; each further node takes the next.",
        form: Form::Number,
        read: |pooler, node, _| {
            node.unless_null(Node::port).map(|v| pooler.port = v.unwrap_or(PGBOUNCER_PORT))
        },
    },
    Field {
        key: "pool_size",
        doc: "Server connections for each database and role in each pooler; by default sized by cores.",
        form: Form::Number,
        read: |pooler, node, _| node.unless_null(count).map(|v| pooler.pool_size = v),
    },
    Field {
        key: "max_clients",
        doc: "Client connections that each pooler admits.",
        form: Form::Number,
        read: |pooler, node, _| node.unless_null(count).map(|v| pooler.max_clients = v),
    },
];

fn count(node: &Node) -> Result<u32> {
    node.number(1, LARGEST_COUNT)
}

fn rate(node: &Node) -> Result<Rate> {
    let text = node.text()?;
    match text.parse::<Rate>() {
        Ok(rate) if rate.0 >= Bytes::kib(4) => Ok(rate),
        Ok(_) => Err(node.at.error(format!(
            "`{text}` is less than a page a second; give a unit, or use `strategy: off`"
        ))),
        Err(_) => Err(node.at.error(format!("`{text}` is not a rate such as 200MB/s"))),
    }
}

fn rules(pools: &mut PoolsPolicy, node: &Node, reading: &mut Reading) -> Result<()> {
    if !matches!(node.value, Value::Empty) {
        pools.rules.clear();
    }
    for (index, item) in node.items().iter().enumerate() {
        let mut parts = RuleParts::default();
        reading.section(&format!("pools.rules.{index}"), RULE, &mut parts, item)?;
        let RuleParts { database, role, application, node } = parts;
        if database.is_none() && role.is_none() && application.is_none() {
            return Err(item.at.error("a rule needs a `database`, a `role` or an `application`"));
        }
        let node = node.ok_or_else(|| item.at.error("a rule needs a `node`"))?;
        pools.rules.push(Rule { database, role, application, node });
    }
    Ok(())
}

fn pooler(pools: &mut PoolsPolicy, node: &Node, reading: &mut Reading) -> Result<()> {
    let plain = PoolerPolicy { port: PGBOUNCER_PORT, pool_size: None, max_clients: None };
    match node.value {
        Value::Empty => {}
        Value::Map(_) => {
            reading.section("pools.pooler", POOLER, pools.pooler.get_or_insert(plain), node)?;
        }
        _ if node.or_default(Node::switch)? => drop(pools.pooler.get_or_insert(plain)),
        _ => pools.pooler = None,
    }
    Ok(())
}
