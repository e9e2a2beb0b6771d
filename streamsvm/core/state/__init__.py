"""The state of one SVM: its arrays and their capacities, its solutions, window and transaction."""
