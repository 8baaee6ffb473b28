//! The commands that change something in the daemon, and what they print.

use clap::{ArgGroup, Args};
use numasteer_model::NodeId;
use numasteer_model::placement::Backends;
use numasteer_model::policy::Rule;
use numasteer_model::protocol::{Done, Request};
use numasteer_model::text::printable;

use super::{client, wording};
use crate::{CommonOptions, output};

const NAMES: [&str; 3] = ["database", "role", "application"];
const MOST_SKIPPED: usize = 10;

#[derive(Args)]
struct Names {
    /// Backends connected to this database
    #[arg(long, value_name = "NAME")]
    database: Option<String>,
    /// Backends logged in as this role
    #[arg(long, value_name = "NAME")]
    role: Option<String>,
    /// Backends with this application_name
    #[arg(long, value_name = "NAME")]
    application: Option<String>,
}

#[derive(Args)]
#[command(group(ArgGroup::new("backends").args(NAMES).required(true).multiple(true)))]
pub struct PinArgs {
    #[command(flatten)]
    names: Names,
    /// The node for the backends that match every given name
    #[arg(long, value_name = "ID")]
    node: u32,
}

#[derive(Args)]
#[command(group(ArgGroup::new("pins").args(NAMES).arg("all").required(true).multiple(true)))]
pub struct UnpinArgs {
    #[command(flatten)]
    names: Names,
    /// Every pin
    #[arg(long, conflicts_with_all = NAMES)]
    all: bool,
}

impl From<PinArgs> for Request {
    fn from(PinArgs { names, node }: PinArgs) -> Self {
        let Names { database, role, application } = names;
        Self::Pin { rule: Rule { database, role, application, node: NodeId(node) } }
    }
}

impl From<UnpinArgs> for Request {
    fn from(UnpinArgs { names, all }: UnpinArgs) -> Self {
        let Names { database, role, application } = names;
        Self::Unpin { backends: (!all).then_some(Backends { database, role, application }) }
    }
}

pub fn run(request: &Request, options: &CommonOptions) -> anyhow::Result<()> {
    let done: Done = client::ask(options, request.clone())?;
    Ok(output::show(options, &done, render)?)
}

fn render(done: &Done) -> String {
    let mut lines = vec![done.message.clone()];
    // A pattern can have thousands of files skipped; what else there is to say comes last.
    let (skipped, others): (Vec<_>, _) =
        done.notes.iter().partition(|it| it.starts_with("skipped "));
    lines.extend(skipped.iter().take(MOST_SKIPPED).map(|note| format!("note: {note}")));
    if skipped.len() > MOST_SKIPPED {
        lines.push(format!("note: skipped {} more; see --json", skipped.len() - MOST_SKIPPED));
    }
    lines.extend(others.iter().map(|note| format!("note: {note}")));
    lines.extend(wording::pending_restart(&done.pending_restart));
    lines.iter().map(|line| printable(line) + "\n").collect()
}
