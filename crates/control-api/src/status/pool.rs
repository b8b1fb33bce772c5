//! Pools in `status`.

use serde::{Deserialize, Serialize};

use crate::measured;

measured! {
    /// A pool of volumes.
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    pub struct PoolStatus {
        /// The bdev that holds the pool.
        pub base: String,
        /// The pool's space, while it runs.
        #[serde(flatten)]
        pub usage: Option<PoolUsage> => nested(),
    }
}

measured! {
    /// A pool's space, in bytes.
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    pub struct PoolUsage {
        /// The pool's UUID.
        pub uuid: String,
        /// The unit in which volumes take space.
        pub cluster_size: u64,
        /// The pool's capacity.
        pub size: u64 => gauge("pool_size_bytes"),
        /// Space in the pool that volumes and snapshots have taken.
        pub used: u64 => gauge("pool_used_bytes"),
        /// Space that is kept for thick volumes.
        pub reserved: u64,
        /// Space that holds the pool's own records.
        pub metadata: u64,
        /// Space in the pool that is neither used nor reserved.
        pub free: u64 => gauge("pool_free_bytes"),
        /// Space that would be free if the storage under a sparse base had room for it.
        #[serde(default)]
        pub overcommitted: u64,
        /// How full the pool is, from 0 to 100.
        pub percent: u8,
        /// The sum of the sizes of the pool's volumes, without its snapshots.
        pub provisioned: u64 => gauge("pool_provisioned_bytes"),
        /// Volumes and snapshots in the pool.
        pub volumes: usize => gauge("pool_volumes"),
        /// Whether the pool is fuller than its `warn_at`.
        pub low: bool,
        /// Whether writes wait for space in the pool.
        pub holding_writes: bool => gauge("pool_holding_writes"),
    }
}
