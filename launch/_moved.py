"""Import paths that were released and have moved, each with its place now."""

PATHS = {
    "allocation": "processes.allocation",
    "benching": "subcommands.benching",
    "demo": "subcommands.demo",
    "demo_clips": "subcommands.demo_clips",
    "doctor": "subcommands.doctor",
    "local": "processes.local",
    "sharing": "processes.sharing",
    "slurm": "subcommands.slurm",
    "slurm_task": "processes.slurm_task",
    "status": "subcommands.status",
    "training": "subcommands.training",
    "using": "subcommands.using",
}
