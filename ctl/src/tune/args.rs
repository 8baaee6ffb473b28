//! `tune`'s command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use numasteer_model::analysis::live::FEWEST_BLOCKS;
use numasteer_model::tune::HOST_SETTINGS;

use crate::measure::load;
use crate::recording::watch;

const APPLYING: &str = "With --apply";

#[derive(clap::Args)]
pub struct Args {
    /// How long to watch
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = watch::duration)]
    pub duration: Duration,
    /// Only the cluster in this directory
    #[arg(long, short = 'D', value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// With no daemon running: the policy to start from [default: /etc/numasteer/policy.yaml]
    #[arg(long, value_name = "POLICY")]
    pub policy: Option<String>,
    /// Try the actions under the server's own load, and save those that win in one drop-in
    #[arg(long)]
    pub apply: bool,
    /// The drop-in [default: policy.d/tuned.yaml, beside the policy]
    #[arg(long, short, value_name = "FILE", requires = "apply", help_heading = APPLYING)]
    pub output: Option<PathBuf>,
    /// Only these actions
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', value_parser = action_names())]
    #[arg(requires = "apply", help_heading = APPLYING)]
    pub only: Vec<String>,
    /// Blocks in each comparison; a block has one turn with the action and one without
    #[arg(long, default_value_t = 12, requires = "apply", help_heading = APPLYING)]
    #[arg(value_parser = clap::value_parser!(u32).range(FEWEST_BLOCKS as i64..=1000))]
    pub runs: u32,
    /// The length of one turn
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = load::seconds)]
    #[arg(requires = "apply", help_heading = APPLYING)]
    pub turn: Duration,
    /// Unmeasured time after each switch [default: 2s, or 20s after pages have stopped moving]
    #[arg(long, value_name = "TIME", value_parser = load::seconds)]
    #[arg(requires = "apply", help_heading = APPLYING)]
    pub warm_up: Option<Duration>,
    /// With no daemon running: try no kernel setting
    #[arg(long, requires = "apply", help_heading = APPLYING)]
    pub no_host: bool,
}

fn action_names() -> PossibleValuesParser {
    let settings = HOST_SETTINGS.iter().map(|setting| setting.key);
    PossibleValuesParser::new(["classes", "huge_pages", "placement"].into_iter().chain(settings))
}
