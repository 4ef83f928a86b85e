-- Until pyproject.toml has a repository under [project.urls], nbdev's "source" links lead nowhere.
function Link(link)
  if link.target:match("^/blob/") then
    return {}
  end
end
