//! What load a server and its poolers can take.

use numasteer_controllers::poolers::pgbouncer::PgBouncer;

use super::environment;
use super::load::Load;
use super::target::Target;
use crate::failure::BadInput;

/// Left for the wait sampler and the daemon.
const SPARE_CONNECTIONS: i64 = 3;

pub fn usable_poolers(target: &Target, load: &Load) -> Result<Vec<u16>, String> {
    let ports = target.pooler_ports()?;
    let program = || PgBouncer::find(&target.endpoint.account).map_err(|error| error.to_string());
    if load.is_prepared() && !program()?.keeps_prepared_statements() {
        return Err("prepared statements need PgBouncer 1.22 or later".into());
    }
    Ok(ports)
}

/// How many clients can connect, without taking the slots kept for superusers.
pub fn free_connections(target: &Target) -> anyhow::Result<u32> {
    let query = "
        SELECT current_setting('max_connections')::int8
               - current_setting('superuser_reserved_connections')::int8
               - coalesce(current_setting('reserved_connections', true)::int8, 0)
               - (SELECT count(*) FROM pg_stat_activity WHERE datid IS NOT NULL)";
    let free: i64 = target.session()?.query_one(query, &[])?.try_get(0)?;
    // The poolers will open theirs, which by default are at most 3 a core and 4 a node.
    let pooled = match target.pooler_ports() {
        Ok(ports) => i64::from(3 * environment::cores()?) + 4 * ports.len() as i64,
        Err(_) => 0,
    };
    Ok((free - SPARE_CONNECTIONS - pooled.min(free / 2)).max(0) as u32)
}

pub fn too_many(clients: u32, room: u32) -> BadInput {
    BadInput(format!(
        "the server has room for {room} clients, not {clients}: raise max_connections"
    ))
}
