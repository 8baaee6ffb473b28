//! What is printed is so, advice works as it is given, and a command leaves nothing behind.

mod advice;
mod leftovers;
mod readings;
mod tune;

use std::process::{Child, Command, Stdio};

use numasteer_testkit::{Cluster, Place, Site};

/// A daemon with the installed policy, beside a server with these settings.
fn observed(settings: &str, through: Command) -> (Site, Cluster) {
    let mut site = Site::new("");
    let mut cluster = Cluster::create(&site, "theirs", Place::Host, None, &[]);
    cluster.configure(settings);
    cluster.start_through(through);
    let engine = serde_json::json!({"data_dir": cluster.data_dir});
    site.write("policy.yaml", &format!("version: 1\nextends: observe-only\nengine: {engine}\n"));
    site.start();
    site.wait_for("the server is seen", |status| status["segment"].is_object());
    (site, cluster)
}

/// Each client repeats `sql`, until the server stops or `options` say so.
fn pgbench(site: &Site, cluster: &Cluster, name: &str, sql: &str, options: &str) -> Child {
    let script = format!("{}.sql", name.len());
    site.write(&script, sql);
    let mut pgbench = cluster.program("pgbench");
    pgbench.env("PGAPPNAME", name).arg("-h").arg(site.path("theirs")).arg("-nf");
    pgbench.arg(site.path(&script)).args(options.split(' ')).arg("postgres");
    pgbench.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
}
