"""What every other package needs: errors, wording, atomic records, processes, this machine."""
