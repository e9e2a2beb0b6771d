"""The dual problem to which every model reduces, and on which every kernel solver works."""
