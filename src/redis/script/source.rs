//! The source text of each Lua script.

use std::time::Duration;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use once_cell::race::OnceBox;
use redis::Cmd;

/// The script's `LOG_LIFETIME`. A call log lasts at least half of this after a call that it has
/// recorded.
pub(in crate::redis) const CALL_LOG_LIFETIME: Duration = Duration::from_hours(2);

pub(in crate::redis) struct Script {
    pub(super) source: &'static str,
    hash: OnceBox<String>,
}

/// Expands to the branch of the script's `load_module` that runs the file of module `$name`, which
/// returns the module.
macro_rules! include_module {
    ($name:literal) => {
        concat!(
            "if name == '",
            $name,
            "' then modules[name] = (function()\n",
            include_str!(concat!("decide/modules/", $name, ".lua")),
            "end)() end\n"
        )
    };
}

/// The decision script. Each file uses the definitions of those before it.
pub(super) static DECIDE: Script = Script::new(concat!(
    include_str!("decide/layout.lua"),
    include_str!("decide/meter.lua"),
    include_str!("decide/record.lua"),
    include_str!("decide/value.lua"),
    include_str!("decide/admission.lua"),
    "function load_module(name)\nif modules[name] then return modules[name] end\n",
    include_module!("calendar"),
    include_module!("conversion"),
    include_module!("counter_storage"),
    include_module!("counters"),
    include_module!("settlement"),
    include_module!("refund"),
    include_module!("overrun"),
    include_module!("shortfall"),
    include_module!("queue"),
    include_module!("permits"),
    "return modules[name]\nend\n",
    include_str!("decide/batch.lua"),
));
pub(in crate::redis) static HEARTBEAT: Script = Script::new(include_str!("heartbeat.lua"));
pub(in crate::redis) static FENCE: Script = Script::new(include_str!("fence.lua"));
pub(in crate::redis) static PROBE: Script = Script::new(include_str!("probe.lua"));

impl Script {
    const fn new(source: &'static str) -> Self {
        Self {
            source,
            hash: OnceBox::new(),
        }
    }

    /// Returns an `EVALSHA` command if the server has the script cached, and otherwise `EVAL`. The
    /// caller adds the arguments.
    pub(in crate::redis) fn create_command(&self, is_cached: bool) -> Cmd {
        let hash = || {
            Box::new(hex::encode(digest(
                &SHA1_FOR_LEGACY_USE_ONLY,
                self.source.as_bytes(),
            )))
        };
        let mut command = redis::cmd(if is_cached { "EVALSHA" } else { "EVAL" });
        command.arg(if is_cached {
            self.hash.get_or_init(hash).as_str()
        } else {
            self.source
        });
        command
    }
}
